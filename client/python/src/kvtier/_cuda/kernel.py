"""The kernel that gathers and scatters small pieces; gpu/copy_kernel.h has its contract."""

import functools
import weakref
from ctypes import addressof, byref, c_size_t, c_uint, c_uint64, c_void_p
from importlib import resources

import numpy as np
import numpy.typing as npt

from kvtier import _background
from kvtier._arrays import host_bytes
from kvtier._cuda.driver import Device
from kvtier._cuda.pinned import PORTABLE_AND_MAPPED, address_on
from kvtier._cuda.streams import Stream
from kvtier._warnings import warn_rarely
from kvtier.errors import CacheError

LARGEST_PIECE = 16 << 10
"""One warp copies a piece alone, so larger ones must be cut up to keep all warps busy."""

_THREADS_PER_BLOCK = 256
_WARPS_PER_BLOCK = _THREADS_PER_BLOCK // 32
_MOST_BLOCKS = 32  # The rest of the GPU stays with the engine.
_USUAL_PIECES = 16384


class PieceList:
    """Pinned memory for one launch's pieces. It must stay as it is until the launch has ended."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._rows = np.empty((0, 3), np.int64)
        self._address = 0

    def fill(self, *columns: npt.NDArray[np.int64]) -> int:
        """From the pieces' targets, sources and sizes. Returns the list's address on the GPU."""
        count = len(columns[0])
        if count > len(self._rows):
            self._allocate(max(_USUAL_PIECES, 1 << (count - 1).bit_length()))
        for index, column in enumerate(columns):
            self._rows[:count, index] = column
        return self._address

    def _allocate(self, count: int) -> None:
        device, pointer, size = self._device, c_void_p(), count * 3 * 8
        device.call("cuMemHostAlloc", byref(pointer), c_size_t(size), PORTABLE_AND_MAPPED)
        flat = host_bytes(None, pointer.value or 0, size)
        weakref.finalize(
            flat, _background.defer, lambda: device.call("cuMemFreeHost", pointer)
        ).atexit = False
        self._address = address_on(device, pointer)
        self._rows = flat.view(np.int64).reshape(count, 3)


class CopyKernel:
    def __init__(self, device: Device) -> None:
        text = resources.files("kvtier._cuda").joinpath("copy_kernel.ptx").read_bytes()
        module, self._function = c_void_p(), c_void_p()
        device.call("cuModuleLoadData", byref(module), text)
        device.call("cuModuleGetFunction", byref(self._function), module, b"kvtier_copy_pieces")

    def launch(self, stream: Stream, pieces: int, count: int) -> None:
        values = (c_uint64(pieces), c_uint(count))
        arguments = (c_void_p * 2)(*map(addressof, values))
        grid = (min(-(-count // _WARPS_PER_BLOCK), _MOST_BLOCKS), 1, 1)
        shape = (*grid, _THREADS_PER_BLOCK, 1, 1, 0)
        queue = c_void_p(stream.handle)
        stream.device.call("cuLaunchKernel", self._function, *shape, queue, arguments, None)


_loaded = functools.cache(CopyKernel)


def load(device: Device) -> CopyKernel | None:
    """None where the driver cannot compile it, as with CUDA_DISABLE_PTX_JIT."""
    try:
        return _loaded(device)
    except CacheError as error:
        warn_rarely("kvtier copies small pieces slowly, without its kernel: %s", error)
        return None
