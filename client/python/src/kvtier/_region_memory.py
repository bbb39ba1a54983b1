"""A region's buffers and layout: all that is needed to register it with any run of the daemon.

The user holds a `regions.Region`, which adds the link to a client and decides when the region ends.
"""

import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures

from kvtier._cuda import flags
from kvtier._cuda.memory import DeviceBuffer, SparseMemory
from kvtier._geometry import Geometry
from kvtier._memfd import cannot_shrink
from kvtier.errors import CacheError, Code
from kvtier.layout import Layout, layout_message
from kvtier.v1 import cache_pb2 as pb

_MOST_CHUNKS = 8192  # The daemon's limit for one region.
_ALWAYS_STAGED = 1 << 60  # No piece is this large.


class Memfd:
    """Owns a duplicate of the descriptor."""

    device = None
    address = 0  # The client never copies to it, so only offsets matter.

    def __init__(self, fd: int) -> None:
        if not cannot_shrink(fd):
            raise ValueError(
                f"descriptor {fd} is not a memfd that is sealed against shrinking; create it with "
                "MFD_ALLOW_SEALING and add F_SEAL_SHRINK, or use restore and store"
            )
        self.size = os.fstat(fd).st_size
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def describe(self, give: Callable[[int], int]) -> pb.Buffer:
        return pb.Buffer(memfd=give(self._fd))


Buffer = Memfd | DeviceBuffer


class RegionMemory:
    """Keeps the buffers allocated for as long as they are in `buffers`."""

    def __init__(self, buffers: Sequence[Buffer], layout: Layout, from_torch: bool) -> None:
        if not 1 <= len(buffers) <= 512:
            raise ValueError(f"the region has {len(buffers)} buffers; it must have 1 to 512")
        if len({buffer.device and buffer.device.uuid for buffer in buffers}) > 1:
            raise ValueError("a region's buffers must all be in host memory or all on one GPU")
        self.id = secrets.randbits(64) or 1
        self.layout = layout
        self.device = buffers[0].device
        self.from_torch = from_torch
        self.unregistered = False
        self._layout = layout_message(layout)
        self.buffers = list(buffers)
        on_device = self._device_buffers()
        sparse = None if all(each.is_whole for each in on_device) else SparseMemory(on_device)
        self.geometry = Geometry(layout, [(each.address, each.size) for each in buffers], sparse)
        self.flags_memfd = flags.set_up(self.device) if self.device else None
        self.copying: set[futures.Future[None]] = set()

    def keep_until(self, copied: futures.Future[None]) -> None:
        """Makes `Region.unregister` wait for a copy that the client makes without the daemon."""
        self.copying.add(copied)
        copied.add_done_callback(self.copying.discard)
        if self.unregistered:
            raise CacheError(Code.INVALID_ARGUMENT, "the region has been unregistered")

    def is_still_mapped(self) -> bool:
        return all(buffer.is_still_mapped() for buffer in self._device_buffers())

    def register_request(
        self, give: Callable[[int], int], smallest_piece: int
    ) -> pb.RegisterRequest:
        """Raises FAILED_PRECONDITION, with the reason, for device memory that must be staged."""
        request = pb.RegisterRequest(region=self.id, layout=self._layout)
        if self.device and (reason := self._reason_to_stage(smallest_piece)):
            raise CacheError(Code.FAILED_PRECONDITION, reason)
        request.buffers.extend([buffer.describe(give) for buffer in self.buffers])
        if self.flags_memfd is not None:
            request.flags_memfd = give(self.flags_memfd)
        return request

    def _reason_to_stage(self, smallest_piece: int) -> str:
        if smallest_piece >= _ALWAYS_STAGED:
            return "the daemon runs with --gpu-copy staged"
        if (piece := self.geometry.mean_piece) < smallest_piece:
            return f"contiguous pieces average {piece} bytes, which is under {smallest_piece}"
        if (chunks := sum(len(buffer.chunks) for buffer in self._device_buffers())) >= _MOST_CHUNKS:
            return f"the memory consists of {chunks} allocations, more than the daemon maps"
        return ""

    def _device_buffers(self) -> list[DeviceBuffer]:
        return [buffer for buffer in self.buffers if isinstance(buffer, DeviceBuffer)]
