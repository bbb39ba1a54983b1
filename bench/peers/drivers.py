"""The caches in the comparison, by name."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from .cache import Cache, Setup
from .work import Buffer


class Driver(NamedTuple):
    environment: str
    """Made by tools/peers. The peers' dependencies conflict, so each peer has its own."""
    module: str
    class_name: str

    @property
    def python(self) -> Path:
        return Path(sys.prefix).with_name(self.environment) / "bin/python"

    def start(self, setup: Setup, buffer: Buffer) -> Cache[Any]:
        module = import_module(f"{__package__}.{self.module}")
        cache: Cache[Any] = getattr(module, self.class_name)(setup, buffer)
        return cache


OURS = "kvtier"
LIMIT = "no-cache"
DRIVERS = {
    OURS: Driver("kvtier", "kvtier_driver", "Kvtier"),
    LIMIT: Driver("kvtier", "no_cache_driver", "NoCache"),
    "vllm-cpu": Driver("vllm", "vllm_driver", "VllmCpu"),
    "vllm-fs": Driver("vllm", "vllm_driver", "VllmFs"),
    "lmcache-in-process": Driver("lmcache", "lmcache_in_process_driver", "LmcacheInProcess"),
    "lmcache-server": Driver("lmcache", "lmcache_server_driver", "LmcacheServer"),
    "mooncake-offload": Driver("mooncake", "mooncake_driver", "MooncakeOffload"),
    "mooncake-files": Driver("mooncake", "mooncake_driver", "MooncakeFiles"),
    "redis": Driver("kvtier", "redis_driver", "Redis"),
}
