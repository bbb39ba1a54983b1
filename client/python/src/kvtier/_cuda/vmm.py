"""Device memory that is shared by file descriptor, which works between users and containers."""

import contextlib
import weakref
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from kvtier import _background
from kvtier._cuda.driver import Device, as_obstacle, call, device_at
from kvtier.errors import CacheError

HANDLE_TYPE_FD = 1

_PINNED = 1
_ON_DEVICE = 1
_READ = 1
_READ_WRITE = 3
_ZERO = c_uint64(0)


class DeviceMemory:
    """GPU memory that a daemon can map whichever user it runs as. It is not zeroed.

    `torch.as_tensor` and `Client.register` take it as flat bytes. It is freed with its last
    reference, after the GPU's work so far. Raises CacheError if it cannot be allocated.
    """

    _may_be_in_use = True

    def __init__(self, size: int, ordinal: int = 0) -> None:
        if size < 1:
            raise ValueError(f"size is {size}; device memory needs at least one byte")
        device = device_at(ordinal)
        # A CUmemAllocationProp.
        properties = (c_int * 8)(_PINNED, HANDLE_TYPE_FD, _ON_DEVICE, ordinal)
        step, physical = c_size_t(), c_uint64()
        with as_obstacle(f"cannot allocate {size} bytes of shareable memory"), device.current():
            call("cuMemGetAllocationGranularity", byref(step), properties, 0)
            rounded = -(-size // step.value) * step.value
            call("cuMemCreate", byref(physical), c_size_t(rounded), properties, _ZERO)
            self.address = _map(self, device, physical, rounded, _READ_WRITE, self._may_be_in_use)
        self.size = size
        self.__cuda_array_interface__ = _interface(self.address, size)


class DrainedMemory(DeviceMemory):
    """For an owner that has waited for its own work. Freeing it does not wait for the engine's."""

    _may_be_in_use = False


class DeviceBytes:
    """Read-only bytes in the daemon's GPU tier, for `torch.as_tensor` or `cupy.asarray`."""

    def __init__(self, pool: "GpuPool", offset: int, size: int) -> None:
        self._pool = pool
        self.__cuda_array_interface__ = _interface(pool.address + offset, size)


class GpuPool:
    """One pool of the daemon's GPU tier, mapped for as long as this or a slice of it lives."""

    def __init__(self, device: Device, size: int, fd: int) -> None:
        physical = c_uint64()
        with device.current():
            call("cuMemImportFromShareableHandle", byref(physical), c_void_p(fd), HANDLE_TYPE_FD)
            self.address = _map(self, device, physical, size, _READ, may_be_in_use=True)

    def __getitem__(self, part: slice) -> DeviceBytes:
        return DeviceBytes(self, part.start, part.stop - part.start)


def _interface(address: int, size: int) -> dict[str, Any]:
    # Never marked read-only, because torch refuses such memory.
    return {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}


def _map(
    owner: object, device: Device, physical: c_uint64, size: int, access: int, may_be_in_use: bool
) -> int:
    """Maps the allocation for as long as `owner` lives, and releases the handle."""
    address, length = c_uint64(), c_size_t(size)
    try:
        with contextlib.ExitStack() as undo:
            call("cuMemAddressReserve", byref(address), length, _ZERO, _ZERO, _ZERO)
            undo.callback(device.call, "cuMemAddressFree", address, length)
            call("cuMemMap", address, length, _ZERO, physical, _ZERO)
            undo.callback(device.call, "cuMemUnmap", address, length)
            rights = (c_int * 3)(_ON_DEVICE, device.ordinal, access)
            call("cuMemSetAccess", address, length, rights, c_size_t(1))
            unmap = undo.pop_all()
    finally:
        call("cuMemRelease", physical)

    def free() -> None:
        with unmap, contextlib.suppress(CacheError):
            if may_be_in_use:  # Unlike cuMemFree, cuMemUnmap need not wait.
                device.call("cuCtxSynchronize")

    weakref.finalize(owner, _background.defer, free).atexit = False
    return address.value
