"""Copies between flat host arrays, spread over a few threads when they are large."""

import os
from collections import deque

import numpy as np

from kvtier import _background
from kvtier._arrays import Bytes

_SLICE_BYTES = 4 << 20
_BYTES_PER_THREAD = 8 << 20  # Below this, starting a thread costs more than it saves.
_MOST_THREADS = 4  # More would only contend for the memory bus, and with the engine.


class HostCopies:
    """Collects copies, and runs them at the end of its `with` block."""

    def __init__(self) -> None:
        self._slices: deque[tuple[Bytes, Bytes]] = deque()
        self._size = 0

    def add(self, target: Bytes, source: Bytes) -> None:
        self._size += len(source)
        while len(source) > _SLICE_BYTES:
            self._slices.append((target[:_SLICE_BYTES], source[:_SLICE_BYTES]))
            target, source = target[_SLICE_BYTES:], source[_SLICE_BYTES:]
        self._slices.append((target, source))

    def __enter__(self) -> "HostCopies":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            return
        threads = min(self._size // _BYTES_PER_THREAD, len(os.sched_getaffinity(0)), _MOST_THREADS)
        helpers = [_background.spawn(self._work) for _ in range(threads - 1)]
        try:
            self._work()
        finally:
            self._slices.clear()
            for helper in helpers:
                helper.join()

    def _work(self) -> None:
        while True:
            try:
                target, source = self._slices.popleft()
            except IndexError:
                return
            np.copyto(target, source)
