"""A device for vLLM's offloading worker, which otherwise refuses to run without a GPU.

vLLM plans each transfer as lists of addresses and sizes, and hands them to its platform's copy
engine. These classes are such a platform, whose engine copies within host memory.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from vllm.platforms import current_platform
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch
from vllm.v1.kv_offload.cpu.platforms.base import RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

from .cache import CORES
from .copies import copy_pieces
from .work import MIB

_BATCH_BYTES = 32 * MIB
_threads = ThreadPoolExecutor(CORES)


def register() -> None:
    DeviceRuntimeFactory.register(current_platform._enum, __name__, HostDevice.__name__)


class HostDevice:
    """vLLM's `DeviceRuntime` and `CopyEngine` in one."""

    capabilities = RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def register_host(self, address: int, size: int) -> bool:
        return False

    def create_copy_engine(self, **_: object) -> "HostDevice":
        return self

    def new_batch(self, count: int) -> Any:
        return CopyBatch(*(np.empty(count, dtype) for dtype in (np.uint64, np.uint64, np.int64)))

    def new_stream(self) -> "_Stream":
        return _Stream()

    def close(self) -> None:
        pass


class _Stream:
    """vLLM's `CopyStream`. All pieces of a transfer have one size."""

    def __init__(self) -> None:
        self._parts: list[Future[None]] = []

    def submit(self, batch: Any, count: int) -> None:
        targets, sources, size = batch.dst_ptrs[:count], batch.src_ptrs[:count], int(batch.sizes[0])
        step = max(1, min(_BATCH_BYTES // size, count // CORES))
        self._parts = [
            _threads.submit(copy_pieces, targets[at : at + step], sources[at : at + step], size)
            for at in range(0, count, step)
        ]

    def done(self) -> bool:
        return all(part.done() for part in self._parts)

    def synchronize(self) -> None:
        for part in reversed(self._parts):  # One wake-up, not one for each part.
            part.result()

    def wait_for_compute(self) -> None:
        pass

    def wait_for(self, previous: "_Stream") -> None:
        """No two transfers here touch the same bytes, so they need no order."""

    def elapsed_seconds(self) -> None:
        pass
