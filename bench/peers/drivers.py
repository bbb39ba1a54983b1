"""The caches in the comparison, by name."""

from collections.abc import Callable

from .cache import Cache, Setup
from .kvtier_driver import Kvtier
from .lmcache_in_process_driver import LmcacheInProcess
from .lmcache_server_driver import LmcacheServer
from .mooncake_driver import MooncakeFiles, MooncakeOffload
from .redis_driver import Redis
from .work import Buffer

OURS = "kvtier"
DRIVERS: dict[str, Callable[[Setup, Buffer], Cache]] = {
    OURS: Kvtier,
    "mooncake-offload": MooncakeOffload,
    "mooncake-files": MooncakeFiles,
    "lmcache-in-process": LmcacheInProcess,
    "lmcache-server": LmcacheServer,
    "redis": Redis,
}
