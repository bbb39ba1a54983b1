"""LMCache's local CPU and local disk backends, inside the worker's process.

Its engine has no connector for host memory, so this calls the storage manager below the engine and
does the connector's copy itself.
"""

from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Any, NamedTuple

from .cache import CORES, Batches, Setup, TieredCache, require
from .copies import copy_pieces, packed
from .work import GIB, MIB, TOKENS_PER_SEGMENT, Addresses, Buffer, Prefix

_RAM, _DISK = "LocalCPUBackend", "LocalDiskBackend"


def _part(name: str) -> Any:
    return import_module(f"lmcache.inprocess.v1.{name}")


class _Request(NamedTuple):
    prefix: Prefix
    keys: list[Any]
    addresses: Addresses


class LmcacheInProcess(TieredCache[_Request]):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        self._torch = import_module("torch")
        config = _part("config").LMCacheEngineConfig.from_defaults(
            chunk_size=TOKENS_PER_SEGMENT,
            local_cpu=True,
            max_local_cpu_size=setup.ram_bytes / GIB,
            local_disk=str(setup.ssd_dir),
            max_local_disk_size=setup.ssd_bytes / GIB,
            extra_config={"use_odirect": True, "disk_io_threads": 32},
        )
        model = _part("metadata").LMCacheMetadata(
            model_name="peers",
            world_size=1,
            local_world_size=1,
            worker_id=0,
            local_worker_id=0,
            kv_dtype=self._torch.float16,
            kv_shape=(1, 2, TOKENS_PER_SEGMENT, 8, 128),
        )
        events = _part("event_manager").EventManager()
        self._manager = _part("storage_backend.storage_manager").StorageManager(
            config, model, events
        )
        self._disk = self._manager.storage_backends[_DISK]
        # From the disk, each thread waits between its copies, so twice as many keep it busy.
        self._batches = {_RAM: Batches(CORES, 32 * MIB), _DISK: Batches(2 * CORES, 32 * MIB)}

    def version(self) -> str:
        return metadata.version("lmcache")

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        make_key = import_module("lmcache.utils").CacheEngineKey
        keys = [
            make_key("peers", 1, 0, prefix.number << 32 | position, self._torch.float16)
            for position in range(len(prefix))
        ]
        return _Request(prefix, keys, self.buffer.addresses(prefix))

    def publish(self, request: _Request) -> None:
        prefix, keys, addresses = request
        shape, dtype = prefix.shape, self._torch.float16
        width = shape.segment_bytes // (2 * TOKENS_PER_SEGMENT * dtype.itemsize)
        chunks = self._manager.batched_allocate(
            self._torch.Size([2, 1, TOKENS_PER_SEGMENT, width]), dtype, len(keys), busy_loop=False
        )
        require(chunks is not None, "batched_allocate found no room")

        def copy(batch: slice) -> None:
            targets = packed([chunk.data_ptr for chunk in chunks[batch]], shape)
            copy_pieces(targets, addresses[batch], shape.piece_bytes)

        self._batches[_RAM].run(prefix, self.workers, copy)
        self._manager.batched_put(keys, chunks)

    def restore(self, request: _Request) -> None:
        prefix, keys, addresses = request
        found, keys_by_tier = self._manager.batched_contains(keys)
        require(found == len(keys), f"only {found} segments were found")
        (tier,) = keys_by_tier

        def get(batch: slice) -> None:
            chunks = self._manager.batched_get(keys[batch], tier)
            require(all(chunk is not None for chunk in chunks), "batched_get missed a segment")
            sources = packed([chunk.data_ptr for chunk in chunks], prefix.shape)
            copy_pieces(addresses[batch], sources, prefix.shape.piece_bytes)
            for chunk in chunks:
                chunk.ref_count_down()

        self._batches[tier].run(prefix, self.workers, get)

    def await_writes(self, published: Sequence[_Request]) -> float:
        self.wait_until("its writes ended", lambda: not self._disk.disk_worker.put_tasks)
        return 0

    def empty_ram(self, request: _Request) -> None:
        self._manager.clear([_RAM])

    def discard(self, request: _Request) -> None:
        self.empty_ram(request)
        self._disk.batched_remove(request.keys)
        self._disk.current_cache_size = 0  # A removal does not lower it; only an eviction does.
