"""LMCache's multi-process server, with its RAM tier in shared memory and its native file tier.

The worker asks the server for slots in that memory and copies to or from them itself, with plain
copies in place of the slower torch fallback that LMCache has for host memory.
"""

import ctypes
import json
import os
import sys
import uuid
from importlib import import_module, metadata
from typing import Any

from .cache import CORES, TIMEOUT_SECONDS, Batches, Setup, TieredCache, require
from .work import GIB, MIB, SEGMENT_SIZES, Buffer, Prefix

_HOST = "127.0.0.1"
_PORT = 5555
# The server hashes tokens within the timed calls, while the other caches get their keys ready made.
_CHUNK_TOKENS = 1


def _part(name: str) -> Any:
    return import_module(f"lmcache.v1.multiprocess.{name}")


class LmcacheServer(TieredCache):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        files = {
            "type": "fs_native",
            "base_path": str(setup.ssd_dir),
            "relative_tmp_dir": "unfinished",
            "use_odirect": True,
            "num_workers": 8,
            "max_capacity_gb": setup.ssd_bytes / GIB,
        }
        self.start_server(
            *(sys.executable, "-m", "lmcache.v1.multiprocess.server"),
            f"--host={_HOST}",
            f"--port={_PORT}",
            f"--chunk-size={_CHUNK_TOKENS}",
            "--supported-transfer-mode=auto",
            "--shm-name=peers",
            f"--l1-size-gb={setup.ram_bytes / GIB}",
            "--no-l1-use-lazy",
            "--eviction-policy=LRU",
            f"--l2-adapter={json.dumps(files)}",
            "--disable-observability",
            "--worker-reap-timeout-seconds=0",  # It is frozen between its turns.
        )
        self._client = _part("transport.factory").RequestClientFactory.create(
            f"tcp://{_HOST}:{_PORT}"
        )
        self.wait_until("it answered", self._client.noop().query, interval=0.1)
        self._contexts = {size: self._register(size) for size in SEGMENT_SIZES}
        self._batches = Batches(CORES, 32 * MIB)

    def version(self) -> str:
        return metadata.version("lmcache")

    def prepare(self, prefix: Prefix) -> None:
        tokens = [prefix.number] * (len(prefix) * _CHUNK_TOKENS)
        self._prefix = prefix
        self._addresses = self.buffer.addresses(prefix)
        self._instance = prefix.segment_bytes
        self._slots = self._contexts[prefix.segment_bytes].engine_driven_context
        self._key = _part("custom_types").IPCCacheServerKey.from_token_ids(
            model_name=f"peers-{prefix.segment_bytes}",
            world_size=1,
            num_kv_readers=1,
            worker_id=0,
            token_ids=tokens,
            start=0,
            end=len(tokens),
            request_id=uuid.uuid4().hex,
        )

    def publish(self) -> None:
        slots, _ = self._slots.prepare_store(self._key, self._instance)
        self._copy([slot.data_ptr() for slot in slots], self._addresses)
        require(self._slots.commit_store(self._key, self._instance, slots), "commit_store failed")
        self._client.end_session(self._key.request_id)

    def restore(self) -> None:
        request = self._key.request_id
        self._client.lookup(self._key.no_worker_id_version(), 1).result(TIMEOUT_SECONDS)
        found = self._client.wait_prefetch_status(request, TIMEOUT_SECONDS).result(TIMEOUT_SECONDS)
        require(found == len(self._prefix), f"only {found} segments were found")
        slots = self._slots.prepare_retrieve(self._key, self._instance, found)
        self._copy(self._addresses, [slot.data_ptr() for slot in slots])
        self._client.commit_retrieve(self._key, self._instance)
        self._released = self._client.end_session(request)

    def await_writes(self) -> float:
        self.wait_until("its writes ended", lambda: len(self._files()) == len(self._prefix), 0.01)
        return 0

    def empty_ram(self) -> None:
        self._released.result(TIMEOUT_SECONDS)
        self._client.clear(force=True).result(TIMEOUT_SECONDS)

    def discard(self) -> None:
        self.empty_ram()
        for name in self._files():
            (self.setup.ssd_dir / name).unlink()

    def _register(self, segment_bytes: int) -> Any:
        """Registers the buffer as a model of one layer, under the segment size as its id."""
        torch = import_module("torch")
        blocks = torch.from_numpy(self.buffer.bytes).view(torch.float16)
        layers = {"layer": blocks.view(self.buffer.size // segment_bytes, _CHUNK_TOKENS, -1)}
        context = _part("transfer_context.worker_transfer").create_transfer_context(
            layers, instance_id=segment_bytes, req_client=self._client, mode="engine_driven"
        )
        context.register(layers, f"peers-{segment_bytes}", 1, 1, TIMEOUT_SECONDS)
        shared = _part("transfer_context.shm").EngineDrivenContextShm
        require(isinstance(context.engine_driven_context, shared), "/dev/shm is too small for it")
        return context

    def _copy(self, targets: list[int], sources: list[int]) -> None:
        require(len(targets) == len(sources), "the server gave too few slots")

        def copy(batch: slice) -> None:
            for target, source in zip(targets[batch], sources[batch], strict=True):
                ctypes.memmove(target, source, self._prefix.segment_bytes)

        self._batches.run(self._prefix, copy)

    def _files(self) -> list[str]:
        return [name for name in os.listdir(self.setup.ssd_dir) if name != "unfinished"]
