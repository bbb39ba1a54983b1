"""LMCache's local CPU and local disk backends, inside the worker's process.

Its engine has no connector for host memory, so this calls the storage manager below the engine and
does the connector's copy itself.
"""

import ctypes
from importlib import import_module, metadata
from typing import Any

from .cache import CORES, Batches, Setup, TieredCache, require
from .work import GIB, MIB, TOKENS_PER_SEGMENT, Buffer, Prefix

_RAM, _DISK = "LocalCPUBackend", "LocalDiskBackend"


def _part(name: str) -> Any:
    return import_module(f"lmcache.inprocess.v1.{name}")


class LmcacheInProcess(TieredCache):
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

    def prepare(self, prefix: Prefix) -> None:
        make_key = import_module("lmcache.utils").CacheEngineKey
        self._prefix = prefix
        self._addresses = self.buffer.addresses(prefix)
        self._keys = [
            make_key("peers", 1, 0, prefix.number << 32 | position, self._torch.float16)
            for position in range(len(prefix))
        ]
        width = prefix.segment_bytes // (2 * TOKENS_PER_SEGMENT * self._torch.float16.itemsize)
        self._shape = self._torch.Size([2, 1, TOKENS_PER_SEGMENT, width])

    def publish(self) -> None:
        chunks = self._manager.batched_allocate(
            self._shape, self._torch.float16, len(self._keys), busy_loop=False
        )
        require(chunks is not None, "batched_allocate found no room")

        def copy(batch: slice) -> None:
            for chunk, address in zip(chunks[batch], self._addresses[batch], strict=True):
                ctypes.memmove(chunk.data_ptr, address, self._prefix.segment_bytes)

        self._batches[_RAM].run(self._prefix, copy)
        self._manager.batched_put(self._keys, chunks)

    def restore(self) -> None:
        found, keys_by_tier = self._manager.batched_contains(self._keys)
        require(found == len(self._keys), f"only {found} segments were found")
        (tier,) = keys_by_tier

        def get(batch: slice) -> None:
            chunks = self._manager.batched_get(self._keys[batch], tier)
            for chunk, address in zip(chunks, self._addresses[batch], strict=True):
                require(chunk is not None, "batched_get missed a segment")
                ctypes.memmove(address, chunk.data_ptr, self._prefix.segment_bytes)
                chunk.ref_count_down()

        self._batches[tier].run(self._prefix, get)

    def await_writes(self) -> float:
        self.wait_until("its writes ended", lambda: not self._disk.disk_worker.put_tasks)
        return 0

    def empty_ram(self) -> None:
        self._manager.clear([_RAM])

    def discard(self) -> None:
        self.empty_ram()
        self._disk.batched_remove(self._keys)
        self._disk.current_cache_size = 0  # A removal does not lower it; only an eviction does.
