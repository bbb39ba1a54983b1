"""LMCache's multi-process server, with its RAM tier in shared memory and its native file tier.

The worker asks the server for slots in that memory and copies to or from them itself, with native
copies in place of the slower torch fallback that LMCache has for host memory.
"""

import json
import os
import sys
import uuid
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Any, NamedTuple

from .cache import CORES, TIMEOUT_SECONDS, Batches, Setup, TieredCache, require
from .copies import copy_pieces, packed
from .work import GIB, MIB, SHAPES, Addresses, Buffer, Prefix

_HOST = "127.0.0.1"
_PORT = 5555
# The server hashes tokens within the timed calls, while the other caches get their keys ready made.
_CHUNK_TOKENS = 1


def _part(name: str) -> Any:
    return import_module(f"lmcache.v1.multiprocess.{name}")


class _Request(NamedTuple):
    prefix: Prefix
    key: Any
    addresses: Addresses


class LmcacheServer(TieredCache[_Request]):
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
            f"--max-workers={2 * CORES}",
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
        sizes = {shape.segment_bytes for shape in SHAPES}
        self._contexts = {size: self._register(size) for size in sizes}
        self._batches = Batches(CORES, 32 * MIB)

    def version(self) -> str:
        return metadata.version("lmcache")

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        tokens = [prefix.number] * (len(prefix) * _CHUNK_TOKENS)
        key = _part("custom_types").IPCCacheServerKey.from_token_ids(
            model_name=f"peers-{prefix.shape.segment_bytes}",
            world_size=1,
            num_kv_readers=1,
            worker_id=0,
            token_ids=tokens,
            start=0,
            end=len(tokens),
            request_id=uuid.uuid4().hex,
        )
        return _Request(prefix, key, self.buffer.addresses(prefix))

    def publish(self, request: _Request) -> None:
        prefix, key, addresses = request
        instance = prefix.shape.segment_bytes
        context = self._contexts[instance].engine_driven_context
        slots, _ = context.prepare_store(key, instance)
        self._copy(prefix, packed([slot.data_ptr() for slot in slots], prefix.shape), addresses)
        require(context.commit_store(key, instance, slots), "commit_store failed")
        self._client.end_session(key.request_id)

    def restore(self, request: _Request) -> None:
        prefix, key, addresses = request
        instance = prefix.shape.segment_bytes
        context = self._contexts[instance].engine_driven_context
        self._client.lookup(key.no_worker_id_version(), 1).result(TIMEOUT_SECONDS)
        status = self._client.wait_prefetch_status(key.request_id, TIMEOUT_SECONDS)
        found = status.result(TIMEOUT_SECONDS)
        require(found == len(prefix), f"only {found} segments were found")
        slots = context.prepare_retrieve(key, instance, found)
        self._copy(prefix, addresses, packed([slot.data_ptr() for slot in slots], prefix.shape))
        context.commit_retrieve(key, instance)
        self._released = self._client.end_session(key.request_id)

    def await_writes(self, published: Sequence[_Request]) -> float:
        segments = sum(len(request.prefix) for request in published)
        self.wait_until("its writes ended", lambda: len(self._files()) == segments, 0.01)
        return 0

    def empty_ram(self, request: _Request) -> None:
        self._released.result(TIMEOUT_SECONDS)
        self._client.clear(force=True).result(TIMEOUT_SECONDS)

    def discard(self, request: _Request) -> None:
        self.empty_ram(request)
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

    def _copy(self, prefix: Prefix, targets: Addresses, sources: Addresses) -> None:
        def copy(batch: slice) -> None:
            copy_pieces(targets[batch], sources[batch], prefix.shape.piece_bytes)

        self._batches.run(prefix, self.workers, copy)

    def _files(self) -> list[str]:
        return [name for name in os.listdir(self.setup.ssd_dir) if name != "unfinished"]
