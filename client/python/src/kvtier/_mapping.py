"""Shared mappings that can use huge pages, which Python's own mmap does not align for."""

import ctypes
import errno
import mmap
import os
import weakref

from kvtier._arrays import Bytes, host_bytes

_HUGE_PAGE_BYTES = 2 << 20
# From asm-generic/mman-common.h.
_PROT_NONE = 0
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Mapping:
    """The first `size` bytes of a file, unmapped with the last reference. Raises OSError."""

    def __init__(self, fd: int, size: int, *, writable: bool) -> None:
        self.size = size
        room = size + _HUGE_PAGE_BYTES
        reserved = _map(0, room, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
        weakref.finalize(self, _libc.munmap, reserved, room).atexit = False
        aligned = reserved + -reserved % _HUGE_PAGE_BYTES
        access = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        self.address = _map(aligned, size, access, mmap.MAP_SHARED | _MAP_FIXED, fd)
        self._writable = writable

    @property
    def bytes(self) -> Bytes:
        return host_bytes(self, self.address, self.size, writable=self._writable)

    def make_private(self, fd: int) -> None:
        """From now on, what this process writes stays its own, as with ordinary memory."""
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _map(self.address, self.size, access, mmap.MAP_PRIVATE | _MAP_FIXED, fd)

    def allocate(self) -> None:
        """Gives a new file its pages: huge ones where the kernel agrees, from Linux 6.1 on.

        It goes in steps, because one call for all would stall the process's other threads.
        """
        flat = self.bytes
        for start in range(0, self.size - _HUGE_PAGE_BYTES + 1, _HUGE_PAGE_BYTES):
            flat[start] = 0  # The kernel collapses only a range that has a page already.
            failed = _libc.madvise(self.address + start, _HUGE_PAGE_BYTES, _MADV_COLLAPSE)
            if failed and ctypes.get_errno() != errno.EAGAIN:
                break  # Further attempts could each wait for the kernel to compact its memory.
        flat[:: mmap.PAGESIZE] = 0


def _map(address: int, size: int, access: int, flags: int, fd: int) -> int:
    mapped: int = _libc.mmap(address, size, access, flags, fd, 0)
    if mapped == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped
