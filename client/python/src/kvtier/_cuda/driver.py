"""Calls into libcuda, which is loaded at the first use of device memory."""

import contextlib
import ctypes
import functools
import threading
import uuid
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_ubyte, c_void_p

from kvtier.errors import CacheError, Code

LIBRARY = "libcuda.so.1"

_NOT_READY = 600
_RELAXED_CAPTURE = 2
_this_thread = threading.local()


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


def has(function: str) -> bool:
    return hasattr(_library(), function)


def call(function: str, *arguments: object) -> bool:
    """False only for a query whose work has not ended.

    A plain int is passed as 32 bits, so addresses and sizes need their ctypes type.
    """
    if not has(function):
        raise CacheError(Code.FAILED_PRECONDITION, f"the NVIDIA driver is too old for {function}")
    result: int = getattr(_library(), function)(*arguments)
    if result not in (0, _NOT_READY):
        name = c_char_p()
        _library().cuGetErrorName(result, byref(name))
        raise CacheError(Code.INTERNAL, f"{function} failed with {(name.value or b'?').decode()}")
    return result == 0


@contextlib.contextmanager
def as_obstacle(what: str) -> Iterator[None]:
    """Turns a failure into FAILED_PRECONDITION, on which the client tries the next path."""
    try:
        yield
    except (CacheError, OSError) as error:
        raise CacheError(Code.FAILED_PRECONDITION, f"{what}: {error}") from None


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
        """A nested use makes no call, and so does not have to win the GIL back."""
        outer = getattr(_this_thread, "device", None)
        if outer is self:
            yield
            return
        call("cuCtxPushCurrent_v2", self._context)
        _this_thread.device = self
        # By default, a query or an allocation spoils the graph that any other thread is capturing.
        mode = c_int(_RELAXED_CAPTURE)
        _library().cuThreadExchangeStreamCaptureMode(byref(mode))
        try:
            yield
        finally:
            _library().cuThreadExchangeStreamCaptureMode(byref(mode))
            _this_thread.device = outer
            call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def call(self, function: str, *arguments: object) -> bool:
        with self.current():
            return call(function, *arguments)


@functools.cache
def devices() -> list[Device]:
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return [Device(ordinal) for ordinal in range(count.value)]


def device_at(ordinal: int) -> Device:
    if not 0 <= ordinal < len(devices()):
        raise ValueError(f"ordinal is {ordinal}, but this process sees {len(devices())} GPUs")
    return devices()[ordinal]


def gpu_uuid(ordinal: int = 0) -> str:
    """The name by which the daemon knows one of this process's GPUs. It makes no context."""
    return device_at(ordinal).uuid


def find_device(wanted: str) -> Device:
    for device in devices():
        if device.uuid == wanted:
            return device
    message = f"this process cannot see {wanted!r}; check CUDA_VISIBLE_DEVICES"
    raise CacheError(Code.FAILED_PRECONDITION, message)
