"""What the kernel counts for a process, and its pages, page cache and network interfaces."""

import ctypes
import fcntl
import mmap
import os
import socket
import struct
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import numpy.typing as npt

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FIXED, _MADV_COLLAPSE, _HUGE_PAGE_BYTES = 0x10, 25, 2 << 20
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_IFREQ = struct.Struct("16sH22x")


def cpu_seconds(pids: Iterable[int]) -> float:
    total = 0.0
    for pid in pids:
        clock = ctypes.c_int()
        if error := _libc.clock_getcpuclockid(pid, ctypes.byref(clock)):
            raise OSError(error, f"process {pid} has no CPU clock")
        total += time.clock_gettime(clock.value)
    return total


def io_count(pids: Iterable[int], counter: str) -> int:
    """`read_bytes` and `write_bytes` count what reaches the block layer, or is bound to."""
    lines = [line for pid in pids for line in Path(f"/proc/{pid}/io").read_text().splitlines()]
    return sum(int(line.split()[1]) for line in lines if line.startswith(f"{counter}:"))


def map_huge_pages(fd: int, size: int) -> npt.NDArray[np.uint8]:
    """Maps shared memory as the daemon does: aligned, and in huge pages if the kernel agrees."""
    room = np.frombuffer(mmap.mmap(-1, size + _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE), np.uint8)
    aligned = room[-room.ctypes.data % _HUGE_PAGE_BYTES :][:size]
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(aligned.ctypes.data, size, access, flags | mmap.MAP_POPULATE, fd, 0) == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size} bytes")
    _libc.madvise(aligned.ctypes.data, size, _MADV_COLLAPSE)
    return aligned


def sync_file_system(directory: Path) -> None:
    fd = os.open(directory, os.O_RDONLY)
    try:
        if _libc.syncfs(fd) != 0:
            raise OSError(ctypes.get_errno(), f"cannot sync the file system of {directory}")
    finally:
        os.close(fd)


def drop_page_cache(directory: Path) -> None:
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def use_loopback_alone() -> None:
    """Brings `lo` up in a new network namespace. Raises if any other interface is up."""
    with socket.socket() as handle:

        def flags(name: str) -> int:
            reply = fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0))
            return int(_IFREQ.unpack(reply)[1])

        for _, name in socket.if_nameindex():
            if name != "lo" and flags(name) & _IFF_UP:
                raise OSError(f"the peers could listen on {name}; run this through ./dev peers")
        fcntl.ioctl(handle, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", flags("lo") | _IFF_UP))
