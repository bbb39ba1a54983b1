"""Words in pinned shared memory that order the daemon's copies against an engine's streams.

Unlike interprocess events, they work between users, and either side may die at any time. A word
only rises, and is reused only once it has reached its last value. So a late waiter is never held
back by a later use, and nothing has to be given back.
"""

from __future__ import annotations

import os
import threading
from ctypes import c_uint32, c_uint64, c_void_p

import numpy as np

from kvtier._cuda.driver import Device
from kvtier._cuda.pinned import Pin
from kvtier._warnings import warn_rarely
from kvtier.errors import CacheError
from kvtier.memory import SharedMemory

_WORDS = 16384
_WRAP = 1 << 32


class _Table:
    """The process's words. They are never freed, as a stream may write them at any later time."""

    def __init__(self, device: Device) -> None:
        self.memory = SharedMemory(4 * _WORDS)
        self.pin = Pin(device, self.memory)
        self.addresses: dict[Device, int] = {}
        self.words = self.memory.bytes.view(np.uint32)
        self._last_values = [0] * _WORDS
        self._next = 0

    def reserve(self, device: Device, steps: int) -> Flag | None:
        for _ in range(_WORDS):
            word, self._next = self._next, (self._next + 1) % _WORDS
            base = self._last_values[word]
            if self.words[word] == base:
                self._last_values[word] = (base + steps) % _WRAP
                return Flag(self, device, word, base)
        return None


class Flag:
    """One use of a word, which counts steps from 1."""

    def __init__(self, table: _Table, device: Device, word: int, base: int) -> None:
        self.word = word
        self._words = table.words
        self._device = device
        self._address = c_uint64(table.addresses[device] + 4 * word)
        self._base = base
        self._step = 0

    def value(self, step: int) -> int:
        return (self._base + step) % _WRAP

    def raise_to(self, step: int) -> None:
        """From one thread of the host. After the last step, the word is no longer this flag's."""
        if step > self._step:
            self._step = step
            self._words[self.word] = self.value(step)

    def raise_after(self, stream: int, step: int) -> None:
        self._queue("cuStreamWriteValue32_v2", stream, step)

    def hold_back(self, stream: int, step: int) -> None:
        self._queue("cuStreamWaitValue32_v2", stream, step)

    def _queue(self, function: str, stream: int, step: int) -> None:
        self._device.call(function, c_void_p(stream), self._address, c_uint32(self.value(step)), 0)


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


def reserve(device: Device, steps: int) -> Flag | None:
    """The caller must see to it that the flag reaches its last step. None if none is free."""
    if _table is None or device not in _table.addresses:
        return None
    with _lock:
        return _table.reserve(device, steps)


def raised_by(device: Device, stream: int) -> Flag | None:
    """A flag of one step, which follows the stream's work so far."""
    if flag := reserve(device, 1):
        try:
            flag.raise_after(stream, 1)
            return flag
        except CacheError:  # Not every platform has stream memory operations.
            flag.raise_to(1)
    return None


def _reset_in_child() -> None:
    """The words are the parent's. They are kept, so that nothing tries to unpin them."""
    global _lock, _setting_up, _table
    _inherited.append(_table)
    _lock, _setting_up, _table = threading.Lock(), threading.Lock(), None


_inherited: list[_Table | None] = []
os.register_at_fork(after_in_child=_reset_in_child)
