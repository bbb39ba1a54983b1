"""Streams, the DMA copies on them, and events that stay inside this process."""

import weakref
from collections import defaultdict
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

import numpy as np
import numpy.typing as npt

from kvtier import _background
from kvtier._cuda.driver import Device, has

_NON_BLOCKING = 1
_DISABLE_TIMING = 2
# A CUmemcpyAttributes: read in stream order, no location hints, prefer overlap with compute.
_COPY_ATTRIBUTES = (c_int * 6)(1, 0, 0, 0, 0, 1)

_idle_events: defaultdict[Device, list[c_void_p]] = defaultdict(list)


class Stream:
    """A new stream that no other waits for, or with `handle` a borrowed one."""

    def __init__(self, device: Device, handle: int | None = None) -> None:
        self.device = device
        if handle is None:
            created = c_void_p()
            device.call("cuStreamCreate", byref(created), _NON_BLOCKING)
            weakref.finalize(
                self, _background.defer, lambda: device.call("cuStreamDestroy_v2", created)
            ).atexit = False
            handle = created.value or 0
        self.handle = handle

    def copy(self, to: int, source: int, size: int) -> None:
        arguments = (c_uint64(to), c_uint64(source), c_size_t(size), c_void_p(self.handle))
        self.device.call("cuMemcpyAsync", *arguments)

    def copy_each(self, *columns: npt.NDArray[np.int64]) -> None:
        """`copy` for arrays of its arguments."""
        for piece in np.stack(columns, axis=1).tolist():
            self.copy(*piece)

    def copy_batch(self, *columns: npt.NDArray[np.int64]) -> None:
        """The same in one call, for contiguous arrays, pinned memory and a stream of its own."""
        lists = [c_void_p(column.ctypes.data) for column in columns]
        batch = (*lists, c_size_t(len(columns[0])), _COPY_ATTRIBUTES, byref(c_size_t(0)))
        one, stream = c_size_t(1), c_void_p(self.handle)
        if has("cuMemcpyBatchAsync_v2"):  # From CUDA 13.0.
            self.device.call("cuMemcpyBatchAsync_v2", *batch, one, stream)
        elif has("cuMemcpyBatchAsync"):  # From CUDA 12.8.
            self.device.call("cuMemcpyBatchAsync", *batch, one, byref(c_size_t()), stream)
        else:
            self.copy_each(*columns)

    def synchronize(self) -> None:
        self.device.call("cuStreamSynchronize", c_void_p(self.handle))


class Event:
    """The work so far on a stream. It returns to a pool with its last reference."""

    def __init__(self, device: Device, stream: int) -> None:
        self._device = device
        idle = _idle_events[device]
        try:
            self._event = idle.pop()
        except IndexError:
            self._event = c_void_p()
            device.call("cuEventCreate", byref(self._event), _DISABLE_TIMING)
        weakref.finalize(self, idle.append, self._event).atexit = False
        device.call("cuEventRecord", self._event, c_void_p(stream))

    def is_done(self) -> bool:
        return self._device.call("cuEventQuery", self._event)
