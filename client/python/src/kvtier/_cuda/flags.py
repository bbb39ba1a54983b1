"""Words in pinned shared memory that order the daemon's copies after an engine's streams.

Unlike interprocess events, they work between users, and either side may die at any time. A word
only rises, and is reused only once it has reached its last value. So a late waiter is never held
back by a later use, and nothing has to be given back.
"""

import os
import threading
from ctypes import c_uint32, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from kvtier._cuda.driver import Device
from kvtier._cuda.pinned import Pin
from kvtier._warnings import warn_rarely
from kvtier.errors import CacheError
from kvtier.memory import SharedMemory

_WORDS = 16384
_WRAP = 1 << 32


class Flag(NamedTuple):
    word: int
    value: int


class _Table:
    """The process's words. They are never freed, as a stream may write them at any later time."""

    def __init__(self, device: Device) -> None:
        self.memory = SharedMemory(4 * _WORDS)
        self.pin = Pin(device, self.memory)
        self.addresses: dict[Device, int] = {}
        self.words = self.memory.bytes.view(np.uint32)
        self._last_values = [0] * _WORDS
        self._next = 0

    def reserve(self) -> Flag | None:
        for _ in range(_WORDS):
            word, self._next = self._next, (self._next + 1) % _WORDS
            if self.words[word] == self._last_values[word]:
                self._last_values[word] = (self._last_values[word] + 1) % _WRAP
                return Flag(word, self._last_values[word])
        return None


_lock = threading.Lock()
_table: _Table | None = None
_setting_up = threading.Lock()  # Apart from `_lock`, since pinning can wait for the GPU.


def set_up(device: Device) -> int | None:
    """Returns the words' memfd, or None if they cannot be pinned. Each call tries again."""
    global _table
    try:
        with _setting_up:
            _table = _table or _Table(device)
            _table.addresses[device] = _table.pin.address_on(device)
            return _table.memory.fileno()
    except (CacheError, OSError) as error:
        warn_rarely("kvtier cannot pin its flags, so transfers wait on the host: %s", error)
        return None


def raised_by(device: Device, stream: int) -> Flag | None:
    """A flag that follows the stream's work so far. None if there can be none."""
    if _table is None or device not in _table.addresses:
        return None
    with _lock:
        flag = _table.reserve()
    if flag:
        address = c_uint64(_table.addresses[device] + 4 * flag.word)
        try:
            device.call(
                "cuStreamWriteValue32_v2", c_void_p(stream), address, c_uint32(flag.value), 0
            )
        except CacheError:  # Not every platform has stream memory operations.
            _table.words[flag.word] = flag.value
            return None
    return flag


def _reset_in_child() -> None:
    """The words are the parent's. They are kept, so that nothing tries to unpin them."""
    global _lock, _setting_up, _table
    _inherited.append(_table)
    _lock, _setting_up, _table = threading.Lock(), threading.Lock(), None


_inherited: list[_Table | None] = []
os.register_at_fork(after_in_child=_reset_in_child)
