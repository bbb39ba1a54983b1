"""SGLang's storage interface, passed on to a store for each host pool.

Start-up may raise. The calls from SGLang's storage threads never do: an exception can end such a
thread for good, and leave the other ranks waiting for it.
"""

import secrets
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    HiCacheStorageConfig,
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolTransfer,
    PoolTransferResult,
)

from kvtier import Client
from kvtier._engines.faults import FaultLog
from kvtier.sglang.host_pages import HostPages
from kvtier.sglang.identity import describe_model, describe_pool
from kvtier.sglang.page_copier import PageCopier
from kvtier.sglang.pool_store import PoolStore
from kvtier.sglang.prompt_lengths import prompt_lengths
from kvtier.sglang.server_watch import server_watch
from kvtier.sglang.startup import check_host_pool, log, read_settings

Answer = TypeVar("Answer")
ExtraInfo: TypeAlias = HiCacheStorageExtraInfo | None
Stores: TypeAlias = dict[str, PoolStore]

_KV = "kv"


class KvtierStorage(HiCacheStorage):  # type: ignore[misc, unused-ignore]
    rank_keyed_mha_drafts = True

    def __init__(self, config: HiCacheStorageConfig, _: object = None) -> None:
        self._config = config
        self._settings = read_settings(config)
        self._model = describe_model(config, self._settings)
        self._client = Client(self._settings.runtime_dir)
        self._faults = FaultLog(log)
        self._stores: Stores = {}
        self._versions: dict[str, Stores] = {}
        self._watch = server_watch()
        prompt_lengths().count_miss = self._count_miss
        if self._watch.has_missed_requests and not self._settings.weights:
            log.warning(
                "kvtier: the weights may have been updated before the backend was attached, so "
                'this server shares nothing; to share, name its weights in the setting "weights"'
            )
            self._watch.note_update()
        if error := self._client.check_daemon():
            log.warning("kvtier: every lookup misses until kvtierd is there: %s", error)

    @property
    def requires_rank_local_backup(self) -> bool:
        """With MLA, one rank stores for all, but no rank sees another's private namespace."""
        return self._watch.version != ""

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        name = str(host_pool_name)
        check_host_pool(name, host_pool)
        pages = HostPages(name, host_pool)
        if name in self._stores and self._stores[name].pool is host_pool:
            return  # SGLang names the KV's pool twice, and a large one is slow to map.
        spec = describe_pool(self._model, self._config, name, host_pool, pages.runs)
        space = self._client.open(spec, timeout=self._settings.lookup_timeout)
        copier = PageCopier(self._client, pages, self._settings.transfer_timeout, is_kv=name == _KV)
        self._stores[name] = PoolStore(self._client, space, copier, self._settings, self._faults)
        self._versions = {}

    def clear(self) -> None:
        """Moves to a private namespace: other servers' entries are not this one's to delete."""
        self._watch.stop_sharing()

    def close(self) -> None:
        if prompt_lengths().count_miss == self._count_miss:
            prompt_lengths().count_miss = None
        self._client.close()

    def exists(self, key: str) -> bool:
        return self._or_miss("lookup", False, lambda stores: stores[_KV].probe([key]) == 1)

    def batch_exists(self, keys: list[str], extra_info: ExtraInfo = None) -> int:
        return self._or_miss(
            "lookup", 0, lambda stores: _look_up(stores, keys, extra_info, secrets.token_bytes(16))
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
            lambda stores: _look_up_in_all(stores, keys, pool_transfers or [], extra_info),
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

    def _count_miss(self, tokens: int) -> None:
        if self._watch.version is not None:
            self._or_miss(
                "lookup", None, lambda stores: self._client.count_miss(stores[_KV].space, tokens)
            )

    def _get(self, pool: str, keys: list[str], indices: Any) -> list[bool]:
        if not keys:
            return []
        self._watch.note_pages()
        done = self._or_miss("load", 0, lambda stores: stores[pool].restore(keys, indices))
        return [at < done for at in range(len(keys))]

    def _set(self, pool: str, keys: list[str], indices: Any, extra_info: ExtraInfo) -> list[bool]:
        if not keys:
            return []
        return self._or_miss(
            "save",
            [False] * len(keys),
            lambda stores: stores[pool].store(keys, indices, _parent(extra_info)),
        )

    def _or_miss(self, action: str, miss: Answer, call: Callable[[Stores], Answer]) -> Answer:
        if (version := self._watch.version) is None:
            self._faults.warn(
                "the storage backend is idle until SGLang's cache is flushed",
                "the weights may have changed, and that cache may have pages of the earlier ones",
            )
            return miss
        try:
            return call(self._stores_of(version))
        except Exception as error:
            self._faults.note(action, f"{type(error).__name__}: {error}")
            return miss

    def _stores_of(self, version: str) -> Stores:
        """A call keeps the stores that it began with, so no page crosses into a later version."""
        if not version:
            return self._stores
        if (stores := self._versions.get(version)) is None:
            stores = {name: store.for_weights(version) for name, store in self._stores.items()}
            self._versions = {version: stores}
            self._faults.warn(
                "this server hits only what it has stored itself",
                "its weights may have changed, or its storage backend was cleared",
            )
        return stores


def _look_up(stores: Stores, keys: list[str], extra_info: ExtraInfo, request_id: bytes) -> int:
    tail_tokens = prompt_lengths().tail_tokens()
    return stores[_KV].look_up(keys, _parent(extra_info), tail_tokens, request_id)


def _look_up_in_all(
    stores: Stores, keys: list[str], transfers: list[PoolTransfer], extra_info: ExtraInfo
) -> PoolTransferResult:
    request_id = secrets.token_bytes(16)
    length = _look_up(stores, keys, extra_info, request_id)
    # Block groups are an optional second form of the KV, which SGLang can do without.
    names = [str(t.name) for t in transfers if t.hit_policy != PoolHitPolicy.BLOCK_GROUPS]
    hits = {_KV: length}
    # A window or a state is of use only where it ends, so a cut by one pool can void another.
    checked = None
    while length != checked:
        checked = length
        for name in names:
            length = length and stores[name].probe_or_fetch(keys[:length], request_id)
            hits.setdefault(name, length)
    is_dense = all(stores[name].needs_every_page for name in names)
    restorable = list(range(1, length + 1))
    return PoolTransferResult(length, hits, restorable if is_dense else restorable[-1:])


def _parent(extra_info: ExtraInfo) -> list[str]:
    return (extra_info.prefix_keys or [])[-1:] if extra_info else []
