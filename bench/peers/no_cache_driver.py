"""The copies and the direct I/O alone, with no keys or index, to show what the machine can do."""

import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from .cache import CORES, Setup, TieredCache, require
from .copies import copy_pieces
from .work import MIB, Addresses, Buffer, Prefix

_CALL_BYTES = 4 * MIB
_CALLS_AT_ONCE = 8


class _Request(NamedTuple):
    piece_bytes: int
    in_buffer: Addresses
    in_pool: Addresses


class NoCache(TieredCache[_Request]):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        pool = mmap.mmap(-1, buffer.size, mmap.MAP_PRIVATE)
        pool.madvise(mmap.MADV_HUGEPAGE)
        self._pool = np.frombuffer(pool, np.uint8)
        self._file = os.open(setup.ssd_dir / "data", os.O_CREAT | os.O_RDWR | os.O_DIRECT, 0o600)
        self._copy_threads = ThreadPoolExecutor(CORES)
        self._io_threads = ThreadPoolExecutor(_CALLS_AT_ONCE)
        self._starts: dict[int, int] = {}
        self._is_in_ram = True

    def version(self) -> str:
        return ""

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        shape = prefix.shape
        size = len(prefix) * shape.segment_bytes
        start = self._starts.setdefault(prefix.number, len(self._starts) * size)
        piece = min(shape.piece_bytes, _CALL_BYTES)
        within = np.arange(0, shape.piece_bytes, piece)
        in_buffer = (self.buffer.addresses(prefix).reshape(-1, 1) + within).ravel()
        return _Request(
            piece, in_buffer, self._pool.ctypes.data + start + np.arange(0, size, piece)
        )

    def publish(self, request: _Request) -> None:
        self._copy(request.in_pool, request.in_buffer, request.piece_bytes)

    def restore(self, request: _Request) -> None:
        if self._is_in_ram:
            self._copy(request.in_buffer, request.in_pool, request.piece_bytes)
            return

        def read(start: int) -> None:
            self._transfer(os.preadv, start)
            part = slice(start // request.piece_bytes, (start + _CALL_BYTES) // request.piece_bytes)
            copy_pieces(request.in_buffer[part], request.in_pool[part], request.piece_bytes)

        list(self._io_threads.map(read, range(0, self._pool.size, _CALL_BYTES)))

    def await_writes(self, published: Sequence[_Request]) -> float:
        starts = range(0, self._pool.size, _CALL_BYTES)
        list(self._io_threads.map(lambda start: self._transfer(os.pwritev, start), starts))
        return 0

    def empty_ram(self, request: _Request) -> None:
        self._pool.fill(0)
        self._is_in_ram = False

    def discard(self, request: _Request) -> None:
        self._starts.clear()
        self._is_in_ram = True

    def _copy(self, targets: Addresses, sources: Addresses, piece_bytes: int) -> None:
        step = -(-len(targets) // max(1, CORES // self.workers))
        helpers = [
            self._copy_threads.submit(
                copy_pieces, targets[at : at + step], sources[at : at + step], piece_bytes
            )
            for at in range(step, len(targets), step)
        ]
        copy_pieces(targets[:step], sources[:step], piece_bytes)
        for helper in helpers:
            helper.result()

    def _transfer(self, call: Callable[[int, list[memoryview], int], int], start: int) -> None:
        moved = call(self._file, [self._pool[start : start + _CALL_BYTES].data], start)
        require(moved == _CALL_BYTES, f"the disk moved {moved} of {_CALL_BYTES} bytes")
