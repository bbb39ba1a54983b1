"""Pinning shared host memory, so that a GPU can reach it."""

import weakref
from ctypes import byref, c_size_t, c_uint64, c_void_p

from kvtier import _background
from kvtier._cuda.driver import Device
from kvtier.memory import SharedMemory

PORTABLE_AND_MAPPED = 3  # The same bits for cuMemHostRegister and cuMemHostAlloc.


class Pin:
    """Keeps the memory pinned, and mapped, until its last reference goes."""

    def __init__(self, device: Device, memory: SharedMemory) -> None:
        self._pointer = c_void_p(memory.address)
        size = c_size_t(memory.size)
        device.call("cuMemHostRegister_v2", self._pointer, size, PORTABLE_AND_MAPPED)
        weakref.finalize(self, _background.defer, lambda: _unpin(device, memory)).atexit = False

    def address_on(self, device: Device) -> int:
        return address_on(device, self._pointer)


def address_on(device: Device, pointer: c_void_p) -> int:
    """On some systems, such as WSL2, the GPU cannot use the host's address."""
    address = c_uint64()
    device.call("cuMemHostGetDevicePointer_v2", byref(address), pointer, 0)
    return address.value


def _unpin(device: Device, memory: SharedMemory) -> None:
    device.call("cuMemHostUnregister", c_void_p(memory.address))
