"""SGLang's storage interface, passed on to a store for each host pool.

Start-up may raise. The calls from SGLang's storage threads never do: an exception can end such a
thread for good, and leave the other ranks waiting for it.
"""

import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
    PoolTransferResult,
)

from kvtier import Client, Namespace
from kvtier._engines.faults import FaultLog
from kvtier.sglang.host_pages import HostPages
from kvtier.sglang.identity import count_weight_updates, describe_model, describe_pool
from kvtier.sglang.pool_store import PoolStore
from kvtier.sglang.startup import check_host_pool, log, read_settings

Answer = TypeVar("Answer")
ExtraInfo: TypeAlias = HiCacheStorageExtraInfo | None

_KV = "kv"


class KvtierStorage(HiCacheStorage):  # type: ignore[misc, unused-ignore]
    rank_keyed_mha_drafts = True
    _was_cleared: ClassVar[bool] = False
    """Outlasts a detach, because the weights may no longer be those of the files."""

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        self._config = config
        self._settings = read_settings(config)
        self._model = describe_model(config, self._settings)
        self._client = Client(self._settings.runtime_dir)
        self._faults = FaultLog(log)
        self._stores: dict[str, PoolStore] = {}
        self._weight_updates = 0
        if self._was_cleared or count_weight_updates():
            self.clear()
        if error := self._client.check_daemon():
            log.warning("kvtier: every lookup misses until kvtierd is there: %s", error)

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        name = str(host_pool_name)
        check_host_pool(name, host_pool)
        pages = HostPages(name, host_pool)
        spec = describe_pool(self._model, self._config, name, host_pool, pages.runs)
        space = self._client.open(spec, timeout=self._settings.lookup_timeout)
        self._stores[name] = PoolStore(self._client, space, pages, self._settings, self._faults)

    def clear(self) -> None:
        """Moves to a private namespace: other servers' entries are not this one's to delete."""
        KvtierStorage._was_cleared = True
        self.requires_rank_local_backup = True  # With MLA, no rank sees another's pages any more.
        self._model = replace(self._model, weights=f"cleared {secrets.token_hex(16)}")
        for store in self._stores.values():
            store.space = Namespace(replace(store.space.spec, weights=self._model.weights))
        self._weight_updates = count_weight_updates()
        log.warning("kvtier: until it restarts, this server hits only what it stores from now on")

    def close(self) -> None:
        self._client.close()

    def exists(self, key: str) -> bool:
        return self._or_miss("lookup", False, lambda: self._stores[_KV].probe([key]) == 1)

    def batch_exists(self, keys: list[str], extra_info: ExtraInfo = None) -> int:
        return self._or_miss(
            "lookup", 0, lambda: self._stores[_KV].look_up(keys, _parent(extra_info))
        )

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: ExtraInfo = None
    ) -> list[bool]:
        return self._get(_KV, keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: ExtraInfo = None
    ) -> list[bool]:
        return self._set(_KV, keys, host_indices, extra_info)

    def batch_exists_v2(
        self,
        keys: list[str],
        pool_transfers: list[PoolTransfer] | None = None,
        extra_info: ExtraInfo = None,
    ) -> PoolTransferResult:
        return self._or_miss(
            "lookup",
            PoolTransferResult(0, {}),
            lambda: self._look_up_in_all(keys, pool_transfers or [], extra_info),
        )

    def batch_get_v2(
        self, transfers: list[PoolTransfer], extra_info: ExtraInfo = None
    ) -> dict[str, list[bool]]:
        return {t.name: self._get(str(t.name), t.keys or [], t.host_indices) for t in transfers}

    def batch_set_v2(
        self, transfers: list[PoolTransfer], extra_info: ExtraInfo = None
    ) -> dict[str, list[bool]]:
        return {
            t.name: self._set(str(t.name), t.keys or [], t.host_indices, extra_info)
            for t in transfers
        }

    def _copying_interface(self, *_: Any, **__: Any) -> Any:
        """SGLang requires these four, and calls them only without "interface_v1"."""
        return None

    get = batch_get = set = batch_set = _copying_interface

    def _look_up_in_all(
        self, keys: list[str], transfers: list[PoolTransfer], extra_info: ExtraInfo
    ) -> PoolTransferResult:
        length = self._stores[_KV].look_up(keys, _parent(extra_info))
        # Block groups are an optional second form of the KV, which SGLang can do without.
        names = [str(t.name) for t in transfers if t.hit_policy != PoolHitPolicy.BLOCK_GROUPS]
        hits = {_KV: length}
        # A window or a state is of use only where it ends, so a cut by one pool can void another.
        checked = None
        while length != checked:
            checked = length
            for name in names:
                length = length and self._stores[name].probe(keys[:length])
                hits.setdefault(name, length)
        is_dense = all(self._stores[name].needs_every_page for name in names)
        restorable = list(range(1, length + 1))
        return PoolTransferResult(length, hits, restorable if is_dense else restorable[-1:])

    def _get(self, pool: str, keys: list[str], indices: Any) -> list[bool]:
        if not keys:
            return []
        done = self._or_miss("load", 0, lambda: self._stores[pool].restore(keys, indices))
        return [at < done for at in range(len(keys))]

    def _set(self, pool: str, keys: list[str], indices: Any, extra_info: ExtraInfo) -> list[bool]:
        if not keys:
            return []
        return self._or_miss(
            "save",
            [False] * len(keys),
            lambda: self._stores[pool].store(keys, indices, _parent(extra_info)),
        )

    def _or_miss(self, action: str, miss: Answer, call: Callable[[], Answer]) -> Answer:
        try:
            if count_weight_updates() == self._weight_updates:
                return call()
            # Pages of the old weights may still be on their way here.
            reason = "the weights have changed; flush the cache, then clear the storage backend"
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        self._faults.note(action, reason)
        return miss


def _parent(extra_info: ExtraInfo) -> list[str]:
    return (extra_info.prefix_keys or [])[-1:] if extra_info else []
