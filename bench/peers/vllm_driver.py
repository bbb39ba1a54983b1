"""vLLM's own offloading: its CPU tier alone, and with its file-system tier behind it.

The manager, the worker and the file I/O are vLLM's. This file makes the calls that its offloading
connector would make in each engine step, and vllm_device.py stands in for the GPU.
"""

import hashlib
import itertools
import time
from collections import deque
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.distributed import init_distributed_environment
from vllm.v1.kv_offload import base, config
from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from . import vllm_device
from .cache import Cache, Setup, TieredCache, require
from .work import MIB, TOKENS_PER_SEGMENT, Buffer, Prefix, Shape

# The file-system tier gives each job one thread, so a prefix goes to and from it in many jobs.
_JOB_BYTES = 32 * MIB
_IDLE_STEP_SECONDS = 0.001  # vLLM's engine sleeps as long after a step that ran no model.
_COMPUTED = base.StoreTrigger.ON_COMPUTE
_ids = itertools.count()


class _Request(NamedTuple):
    context: Any
    keys: list[bytes]
    blocks: list[int]


class VllmCpu(Cache[_Request]):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        vllm_device.register()
        init_distributed_environment(1, 0, f"file://{setup.directory}/ranks", 0, backend="gloo")
        self._manager: Any = None
        self._worker: Any = None

    def version(self) -> str:
        return metadata.version("vllm")

    def use_shape(self, shape: Shape) -> None:
        """vLLM sizes its pool's chunks for one model, so this starts anew."""
        if self._manager:
            self._worker.shutdown()
            self._manager.shutdown()
        self._shape = shape
        planes = torch.from_numpy(self.buffer.bytes.view(np.int8))
        piece = shape.piece_bytes
        self._kv_caches = base.CanonicalKVCaches(
            [base.CanonicalKVCacheTensor(at, piece) for at in planes.view(shape.planes, -1, piece)],
            [[base.CanonicalKVCacheRef(index, piece) for index in range(shape.planes)]],
        )
        spec = self._make_spec()
        self._worker = spec.get_worker(self._kv_caches)
        self._manager = spec.get_manager()

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        hashes = (hashlib.sha256(name.encode()).digest() for name in prefix.names())
        keys = [base.make_offload_key(block_hash, 0) for block_hash in hashes]
        return _Request(_new_context(), keys, prefix.blocks.ravel().tolist())

    def publish(self, request: _Request) -> None:
        context, jobs = request.context, self._store_jobs(request)
        with self._manager.lock:
            self._manager.on_new_request(context)
            stores = [self._manager.prepare_store(job, context, trigger=_COMPUTED) for job in jobs]
            self._end_schedule([])
        accepted = [store and store.keys_to_store for store in stores]
        require(accepted == jobs, "prepare_store did not take every segment")
        chunks = CPULoadStoreSpec(np.concatenate([store.store_spec.chunk_ids for store in stores]))
        copy = next(_ids)
        self._worker.submit_store(copy, self._pointers(request), chunks)
        self._worker.wait({copy})
        require(self._finished_copies() == [copy], "the copy did not end")
        with self._manager.lock:
            done = [base.CompletedTransfer(job, context, _COMPUTED) for job in jobs]
            self._manager.on_step_end(base.StepEndContext(done))
            self._manager.on_request_finished(context)

    def restore(self, request: _Request) -> None:
        self.restore_all([[request]])

    def restore_all(self, queues: Sequence[Sequence[_Request]]) -> None:
        """One scheduler serves all workers, as one engine serves its concurrent requests."""
        ready = [deque(queue) for queue in queues]
        waiting: list[deque[_Request]] = []
        loading: dict[int, deque[_Request]] = {}
        while ready or waiting or loading:
            with self._manager.lock:
                for queue in ready:
                    self._manager.on_new_request(queue[0].context)
                candidates, ready, waiting = waiting + ready, [], []
                for queue in candidates:
                    if (copy := self._try_to_load(queue[0])) is None:
                        waiting.append(queue)
                    else:
                        loading[copy] = queue
                self._end_schedule([queue[0] for queue in loading.values()])
            if loading:
                self._worker.wait({next(iter(loading))})
            else:
                time.sleep(_IDLE_STEP_SECONDS)
            served = [loading.pop(copy) for copy in self._finished_copies()]
            self._end_loads([queue.popleft() for queue in served])
            ready = [queue for queue in served if queue]

    def discard(self, request: _Request) -> None:
        self._reset_ram()

    def _make_spec(self) -> Any:
        return CPUOffloadingSpec(self._config())

    def _config(self, **extra: object) -> Any:
        shape = self._shape
        tokens_per_block = TOKENS_PER_SEGMENT // shape.blocks
        layers = tuple(f"plane {index}" for index in range(shape.planes))
        return config.OffloadingConfig(
            groups=(config.OffloadingGroupConfig(tokens_per_block, layers, group_id=0),),
            worker_kv_bytes_per_block=shape.segment_bytes // shape.blocks,
            enable_kv_cache_events=False,
            extra_config={"cpu_bytes_to_use": self.setup.ram_bytes, **extra},
            engine_id=f"{type(self).__name__}-{next(_ids)}",
            model=config.OffloadingModelConfig("peers", "float16"),
            cache=config.OffloadingCacheConfig(tokens_per_block, blocks_per_chunk=shape.blocks),
            parallel=config.OffloadingParallelConfig(
                rank=0,
                world_size=1,
                local_world_size=1,
                tp_size=1,
                pp_size=1,
                pcp_size=1,
                dcp_size=1,
                data_parallel_index=0,
                data_parallel_size=1,
                data_parallel_rank_local=None,
                is_parallelism_agnostic=True,
            ),
        )

    def _store_jobs(self, request: _Request) -> list[list[bytes]]:
        return [request.keys]

    def _try_to_load(self, request: _Request) -> int | None:
        """Returns the copy's id, or None while a lookup or a read from the disk is under way."""
        context, keys, _ = request
        found = {self._manager.lookup(key, context) for key in keys}
        require(base.LookupResult.MISS not in found, "lookup missed a segment")
        if base.LookupResult.RETRY in found:
            return None
        require(self._manager.commit_hits(keys, context) is not None, "commit_hits refused")
        if base.LookupResult.HIT_PENDING in found:
            return None
        copy, chunks = next(_ids), self._manager.prepare_load(keys, context)
        self._worker.submit_load(copy, chunks, self._pointers(request))
        return copy

    def _pointers(self, request: _Request) -> Any:
        blocks = base.GPULoadStoreSpec(request.blocks, [len(request.blocks)], block_indices=[0])
        return resolve_device_pointers(blocks, self._kv_caches)

    def _finished_copies(self) -> list[int]:
        results = self._worker.get_finished()
        require(all(result.success for result in results), "a copy failed")
        return [result.job_id for result in results]

    def _end_schedule(self, loading: Sequence[_Request]) -> bool:
        """Returns whether the manager has work left."""
        live = {request.context.req_id for request in loading}
        return bool(self._manager.on_schedule_end(base.ScheduleEndContext((), (), live)))

    def _end_loads(self, requests: Sequence[_Request]) -> None:
        with self._manager.lock:
            done = [base.CompletedTransfer(one.keys, one.context, None) for one in requests]
            self._manager.on_step_end(base.StepEndContext(done))
            for request in requests:
                self._manager.on_request_finished(request.context)

    def _reset_ram(self) -> None:
        with self._manager.lock:
            self._manager.reset_cache()
            self._manager.on_reset_flushed()


class VllmFs(VllmCpu, TieredCache[_Request]):
    _is_in_ram = True

    def restore_all(self, queues: Sequence[Sequence[_Request]]) -> None:
        if not self._is_in_ram:
            ((request,),) = queues
            queues = [[part] for part in self._split(request)]
        super().restore_all(queues)

    def await_writes(self, published: Sequence[_Request]) -> float:
        def is_idle() -> bool:
            with self._manager.lock:
                return not self._end_schedule([])

        self.wait_until("its writes ended", is_idle)
        return 0

    def empty_ram(self, request: _Request) -> None:
        self._reset_ram()
        self._is_in_ram = False

    def discard(self, request: _Request) -> None:
        self._reset_ram()
        self._is_in_ram = True
        for path in self.setup.ssd_dir.rglob("*.bin"):
            path.unlink()

    def _make_spec(self) -> Any:
        files = {"type": "fs", "root_dir": str(self.setup.ssd_dir)}
        return TieringOffloadingSpec(self._config(secondary_tiers=[files]))

    def _store_jobs(self, request: _Request) -> list[list[bytes]]:
        return [part.keys for part in self._split(request)]

    def _split(self, request: _Request) -> list[_Request]:
        step, blocks = _JOB_BYTES // self._shape.segment_bytes, self._shape.blocks
        return [
            _Request(
                _new_context(),
                request.keys[at : at + step],
                request.blocks[at * blocks : (at + step) * blocks],
            )
            for at in range(0, len(request.keys), step)
        ]


def _new_context() -> Any:
    return base.ReqContext(req_id=str(next(_ids)))
