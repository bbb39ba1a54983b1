"""Calls into libcuda, which is loaded at the first use of device memory."""

import contextlib
import ctypes
import functools
import uuid
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_ubyte, c_void_p

from kvtier.errors import CacheError, Code

LIBRARY = "libcuda.so.1"


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", c_ubyte * 64),)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(LIBRARY)
    except OSError as error:
        message = f"no NVIDIA driver is installed ({error})"
        raise CacheError(Code.FAILED_PRECONDITION, message) from None
    if result := library.cuInit(0):
        message = f"the NVIDIA driver finds no usable GPU (CUDA error {result})"
        raise CacheError(Code.FAILED_PRECONDITION, message)
    return library


def call(function: str, *arguments: object) -> None:
    """A plain int is passed as 32 bits, so addresses and sizes need their ctypes type."""
    if result := getattr(_library(), function)(*arguments):
        name = c_char_p()
        _library().cuGetErrorName(result, byref(name))
        raise CacheError(Code.INTERNAL, f"{function} failed with {(name.value or b'?').decode()}")


class Device:
    """One GPU, used through its primary context as frameworks do."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        self._handle = c_int()
        call("cuDeviceGet", byref(self._handle), ordinal)
        raw = (c_ubyte * 16)()
        call("cuDeviceGetUuid_v2", raw, self._handle)
        self.uuid = f"GPU-{uuid.UUID(bytes=bytes(raw))}"

    @functools.cached_property
    def _context(self) -> c_void_p:
        context = c_void_p()
        call("cuDevicePrimaryCtxRetain", byref(context), self._handle)
        return context

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def devices() -> list[Device]:
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return [Device(ordinal) for ordinal in range(count.value)]


def find_device(wanted: str) -> Device:
    for device in devices():
        if device.uuid == wanted:
            return device
    message = f"this process cannot see {wanted!r}; check CUDA_VISIBLE_DEVICES"
    raise CacheError(Code.FAILED_PRECONDITION, message)
