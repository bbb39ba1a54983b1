"""The backend's settings, and what it refuses or warns of before the first request."""

import logging
from typing import Any

from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.runtime_context import get_parallel

from kvtier._engines.settings import Settings

log = logging.getLogger("kvtier.sglang")

_SMALLEST_GOOD_PAGE_TOKENS = 16
_TRANSFER_SECONDS = 5  # A flush fails unless SGLang's storage threads stop within 10 seconds.


def read_settings(config: HiCacheStorageConfig) -> Settings:
    """Raises ValueError, also for a set-up that kvtier cannot serve."""
    extra = config.extra_config or {}
    if not extra.get("interface_v1"):
        raise ValueError('kvtier needs the zero-copy interface; add "interface_v1": 1')
    if not isinstance(given := extra.get("kvtier", {}), dict):
        raise ValueError(f'"kvtier" is {given!r}; pass an object of settings')
    if is_replicated(config) and get_parallel().nnodes > 1:
        raise ValueError(
            f"with MLA one rank stores for all, but --nnodes is {get_parallel().nnodes} and kvtier "
            "serves one machine; run on one, or without kvtier"
        )
    Settings.check_names(given)
    return Settings(**{"transfer_timeout": _TRANSFER_SECONDS, **given})


def is_replicated(config: HiCacheStorageConfig) -> bool:
    """SGLang 1.0 tells MLA with a sharded part from MLA without one."""
    return bool(getattr(config, "is_rank_replicated", config.is_mla_model))


def check_host_pool(name: str, pool: Any) -> None:
    if not isinstance(pool, HostKVCache):
        raise ValueError(
            f"kvtier cannot restore the {name} pool, a {type(pool).__name__}, exactly; "
            "run without kvtier"
        )
    if name == "kv" and pool.page_size < _SMALLEST_GOOD_PAGE_TOKENS:
        log.warning(
            "kvtier: --page-size %d makes a tiny segment of every page, which is slow and wastes "
            "space; use --page-size 64",
            pool.page_size,
        )
