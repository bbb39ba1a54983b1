"""Interprocess events, which order a transfer against a worker's streams."""

import weakref
from collections import defaultdict
from ctypes import byref, c_void_p

from kvtier._cuda.driver import Device, IpcHandle, call

_DISABLE_TIMING = 2
_INTERPROCESS = 4

# Events are never destroyed, because using an imported event after its original is gone is
# undefined.
_idle: defaultdict[str, list[tuple[c_void_p, bytes]]] = defaultdict(list)


class Event:
    """Borrowed from a pool, to which it returns with its last reference."""

    def __init__(self, device: Device) -> None:
        self._device = device
        idle = _idle[device.uuid]
        try:
            borrowed = idle.pop()
        except IndexError:
            borrowed = _create(device)
        self._event, self.ipc_handle = borrowed
        self._give_back = weakref.finalize(self, idle.append, borrowed)

    def record(self, stream: int) -> None:
        with self._device.current():
            call("cuEventRecord", self._event, c_void_p(stream))

    def hold_back(self, stream: int) -> None:
        with self._device.current():
            call("cuStreamWaitEvent", c_void_p(stream), self._event, 0)

    def retire(self) -> None:
        """Keeps it out of the pool, for when a record of it may never complete."""
        self._give_back.detach()


def _create(device: Device) -> tuple[c_void_p, bytes]:
    event, handle = c_void_p(), IpcHandle()
    with device.current():
        call("cuEventCreate", byref(event), _INTERPROCESS | _DISABLE_TIMING)
        call("cuIpcGetEventHandle", byref(handle), event)
    return event, bytes(handle)
