"""Device memory through the CUDA driver alone, as an array that the client accepts."""

import contextlib
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np

from kvtier import SharedMemory
from kvtier._cuda.driver import call, devices
from kvtier._cuda.pinned import Pin

CHUNK = 2 << 20


class DeviceArray:
    def __init__(self, address, shape, strides=None):
        self.address = address
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": "|u1",
        }


def allocate(size):
    address = c_uint64()
    with devices()[0].current():
        call("cuMemAlloc_v2", byref(address), c_size_t(size))
    return address.value


def reserve(chunks):
    start, zero = c_uint64(), c_uint64(0)
    with devices()[0].current():
        call("cuMemAddressReserve", byref(start), c_size_t(chunks * CHUNK), zero, zero, zero)
    return start.value


def map_chunks(count, shareable=True, address=None, replace=True):
    """VMM memory, as an engine with sleep mode has. With `address`, it replaces what is there."""
    pinned_on_device_0 = (c_int * 8)(1, int(shareable), 1, 0)
    read_write_on_device_0 = (c_int * 3)(1, 0, 3)
    start, size, zero = address or reserve(count), c_size_t(CHUNK), c_uint64(0)
    with devices()[0].current():
        for index in range(count):
            at, physical = c_uint64(start + index * CHUNK), c_uint64()
            if address and replace:
                call("cuMemUnmap", at, size)
            call("cuMemCreate", byref(physical), size, pinned_on_device_0, zero)
            call("cuMemMap", at, size, zero, physical, zero)
            call("cuMemRelease", physical)
            call("cuMemSetAccess", at, size, read_write_on_device_0, c_size_t(1))
    return start


def new_stream():
    stream = c_void_p()
    with devices()[0].current():
        call("cuStreamCreate", byref(stream), 1)
    return stream.value


@contextlib.contextmanager
def held_back(stream):
    """Work that is queued on the stream within the block runs after it. Other streams go on."""
    gpu, word = devices()[0], SharedMemory(4)
    pin = Pin(gpu, word)
    gpu.call("cuStreamWaitValue32_v2", c_void_p(stream), c_uint64(pin.address_on(gpu)), 1, 0)
    try:
        yield
    finally:
        word.bytes[0] = 1
        gpu.call("cuStreamSynchronize", c_void_p(stream))


def copy(target, source, size, stream=0, wait=True):
    with devices()[0].current():
        call("cuMemcpyAsync", c_uint64(target), c_uint64(source), c_size_t(size), c_void_p(stream))
        if wait:
            call("cuStreamSynchronize", c_void_p(stream))


def upload(address, array):
    copy(address, array.ctypes.data, array.nbytes)


def download(address, shape, stream=0):
    array = np.zeros(shape, np.uint8)
    copy(array.ctypes.data, address, array.nbytes, stream)
    return array
