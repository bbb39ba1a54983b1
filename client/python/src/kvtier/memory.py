"""Host memory that a worker can share with the daemon."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from kvtier._arrays import Bytes, Strided, host_bytes
from kvtier._mapping import Mapping
from kvtier._memfd import create_sealed

if TYPE_CHECKING:
    import torch

_live: weakref.WeakValueDictionary[int, SharedMemory] = weakref.WeakValueDictionary()


class SharedMemory:
    """A sealed, zeroed and mapped memfd whose pages are already allocated.

    It is freed when the last array over it, and the last region that has it, is gone.
    """

    def __init__(self, size: int) -> None:
        if size < 1:
            raise ValueError(f"size is {size}; shared memory needs at least one byte")
        self.size = size
        self._fd = create_sealed("kvtier-region", size)
        weakref.finalize(self, os.close, self._fd).atexit = False
        self._mapping = Mapping(self._fd, size, writable=True)
        self._mapping.allocate()
        self.address = self._mapping.address
        _live[self.address] = self

    def fileno(self) -> int:
        return self._fd

    def _stop_sharing(self) -> None:
        self._mapping.make_private(self._fd)

    @property
    def bytes(self) -> Bytes:
        return host_bytes(self, self.address, self.size)


def shared_array(shape: Sequence[int], dtype: npt.DTypeLike) -> npt.NDArray[Any]:
    """Like `numpy.zeros`, in memory that `Client.register_paged` accepts."""
    memory = SharedMemory(math.prod(shape) * np.dtype(dtype).itemsize)
    return memory.bytes.view(dtype).reshape(shape)


def shared_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Like `torch.zeros`, in memory that `Client.register_paged` accepts."""
    import torch

    memory = SharedMemory(math.prod(shape) * dtype.itemsize)
    return torch.from_numpy(memory.bytes).view(dtype).view(*shape)


def memory_holding(array: Strided) -> SharedMemory | None:
    for reference in _live.valuerefs():
        memory = reference()
        if memory and memory.address <= array.address and array.end <= memory.address + memory.size:
            return memory
    return None
