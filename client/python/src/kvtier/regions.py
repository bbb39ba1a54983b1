"""Memory that is registered with the daemon, and the places of segments in it."""

from __future__ import annotations

import functools
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NamedTuple

from kvtier._arrays import Array, Strided, is_tensor, locate
from kvtier._connection import Connection
from kvtier._cuda import flags
from kvtier._cuda.memory import DeviceBuffer
from kvtier._deadline import Deadline, never
from kvtier._geometry import Geometry
from kvtier._memfd import cannot_shrink
from kvtier._session import Session
from kvtier.errors import CacheError, Code, detached
from kvtier.layout import Layout, Range, layout_message, plane_of
from kvtier.memory import SharedMemory, memory_holding
from kvtier.routes import Route
from kvtier.v1 import cache_pb2 as pb

_MOST_CHUNKS = 8192  # The daemon's limit for one region.
_ALWAYS_STAGED = 1 << 60  # No piece is this large.


class _Memfd:
    """Owns a duplicate of the descriptor."""

    device = None

    def __init__(self, fd: int) -> None:
        if not cannot_shrink(fd):
            raise ValueError(
                f"descriptor {fd} is not a memfd that is sealed against shrinking; create it with "
                "MFD_ALLOW_SEALING and add F_SEAL_SHRINK, or use restore and store"
            )
        self._fd = os.dup(fd)
        weakref.finalize(self, os.close, self._fd).atexit = False

    def describe(self, give: Callable[[int], int]) -> pb.Buffer:
        return pb.Buffer(memfd=give(self._fd))


Buffer = _Memfd | DeviceBuffer


class Region:
    """From `Client.register` or `Client.register_paged`. Unregistered when the last reference goes.

    It keeps its memory allocated until the daemon has let go of it.
    """

    def __init__(
        self, connection: Connection, buffers: Sequence[Buffer], layout: Layout, from_torch: bool
    ) -> None:
        if not 1 <= len(buffers) <= 512:
            raise ValueError(f"the region has {len(buffers)} buffers; it must have 1 to 512")
        if len({buffer.device and buffer.device.uuid for buffer in buffers}) > 1:
            raise ValueError("a region's buffers must all be in host memory or all on one GPU")
        self.id = secrets.randbits(64) or 1
        self.layout = layout
        self.device = buffers[0].device
        self.from_torch = from_torch
        self.unregistered = False
        self._connection = connection
        self._layout = layout_message(layout)
        self._buffers = list(buffers)
        self.geometry = Geometry(layout, self._device_buffers()) if self.device else None
        self.flags_memfd = flags.set_up(self.device) if self.device else None
        self._copying: set[futures.Future[None]] = set()
        unregister = functools.partial(_unregister, self.id, self._buffers)
        self._finalizer = weakref.finalize(self, connection.later, unregister)
        self._finalizer.atexit = False

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    @property
    def gpu(self) -> str | None:
        """The UUID of the GPU that has the memory; None for host memory."""
        return self.device.uuid if self.device else None

    @property
    def route(self) -> Route | None:
        """How bytes get to and from the GPU. None for host memory, and without a daemon."""
        session = self._connection.attached()
        return session.route(self) if session else None

    def unregister(self, timeout: float = 30) -> CacheError | None:
        """Returns None once the daemon has unmapped the region, whose transfers must have ended.

        After an error it can be called again. Either way the region cannot be used any more.
        """
        self.unregistered = True
        deadline = Deadline(timeout)
        if futures.wait(self._copying.copy(), deadline.left).not_done:
            message = "the region is still in use by a transfer; end that and unregister it again"
            return CacheError(Code.FAILED_PRECONDITION, message)
        try:
            if session := self._connection.attached():
                session.unregister(self.id, deadline)
        except CacheError as error:
            return detached(error)
        self._finalizer.detach()
        self._buffers.clear()
        return None

    def keep_until(self, copied: futures.Future[None]) -> None:
        """For the client's own copies, of which the daemon knows nothing."""
        self._copying.add(copied)
        copied.add_done_callback(self._copying.discard)
        if self.unregistered:
            raise CacheError(Code.INVALID_ARGUMENT, "the region has been unregistered")

    def is_still_mapped(self) -> bool:
        return all(buffer.is_still_mapped() for buffer in self._device_buffers())

    def register_request(
        self, give: Callable[[int], int], smallest_piece: int
    ) -> pb.RegisterRequest:
        """Raises FAILED_PRECONDITION, with the reason, for device memory that must be staged."""
        request = pb.RegisterRequest(region=self.id, layout=self._layout)
        if self.geometry and (reason := self._reason_to_stage(self.geometry, smallest_piece)):
            raise CacheError(Code.FAILED_PRECONDITION, reason)
        request.buffers.extend([buffer.describe(give) for buffer in self._buffers])
        if self.flags_memfd is not None:
            request.flags_memfd = give(self.flags_memfd)
        return request

    def _reason_to_stage(self, geometry: Geometry, smallest_piece: int) -> str:
        if smallest_piece >= _ALWAYS_STAGED:
            return "the daemon runs with --gpu-copy staged"
        if (piece := geometry.mean_piece) < smallest_piece:
            return f"contiguous pieces average {piece} bytes, which is under {smallest_piece}"
        if (chunks := sum(len(buffer.chunks) for buffer in self._device_buffers())) >= _MOST_CHUNKS:
            return f"the memory consists of {chunks} allocations, more than the daemon maps"
        return ""

    def _device_buffers(self) -> list[DeviceBuffer]:
        return [buffer for buffer in self._buffers if isinstance(buffer, DeviceBuffer)]


def _unregister(region_id: int, buffers: list[Buffer], session: Session) -> None:
    session.unregister(region_id, never())  # A stalled daemon must still let go when it wakes.
    buffers.clear()


class Placement(NamedTuple):
    """Where one segment lies in a region: in `blocks` or in `ranges`, not both."""

    position: int
    region: Region
    blocks: Sequence[int] = ()
    ranges: Sequence[Range] = ()
    group: int = 0


def region_of_buffers(
    connection: Connection, buffers: Sequence[SharedMemory | int | Array], layout: Layout
) -> Region:
    checked: list[Buffer] = []
    for buffer in buffers:
        if isinstance(buffer, SharedMemory | int):
            checked.append(_Memfd(buffer if isinstance(buffer, int) else buffer.fileno()))
        elif (array := locate(buffer)).on_device and array.contiguous and array.size:
            checked.append(DeviceBuffer(buffer, array.address, array.size))
        else:
            raise ValueError(
                f"buffers[{len(checked)}] is not SharedMemory, a memfd or a contiguous device "
                "array; for other arrays use register_paged"
            )
    return Region(connection, checked, layout, any(map(is_tensor, buffers)))


def region_of_arrays(
    connection: Connection, tensors: Sequence[Array], block_axis: int | Sequence[int]
) -> Region:
    arrays = [locate(tensor) for tensor in tensors]
    axes = [block_axis] * len(arrays) if isinstance(block_axis, int) else block_axis
    counts = {array.shape[axis] for array, axis in zip(arrays, axes, strict=True)}
    if len(counts) != 1 or not all(array.size for array in arrays):
        raise ValueError(f"the tensors have {sorted(counts)} blocks; all need one size above 0")
    buffers, bases = _share(arrays)
    planes = []
    for array, axis in zip(arrays, axes, strict=True):
        buffer = max(index for index, base in enumerate(bases) if base <= array.address)
        planes.append(plane_of(array, axis, buffer, array.address - bases[buffer]))
        if not array.writable:
            raise ValueError(f"tensors[{len(planes) - 1}] is read-only, and loads write into it")
    layout = Layout(counts.pop(), tuple(planes))
    return Region(connection, buffers, layout, any(map(is_tensor, tensors)))


def _share(arrays: Sequence[Strided]) -> tuple[list[Buffer], list[int]]:
    """Buffers that cover the arrays, and their addresses in rising order."""
    if all(array.on_device for array in arrays):
        spans: list[list[int]] = []
        for array in sorted(arrays, key=lambda array: array.address):
            # Arrays that overlap are in one allocation; those that only touch need not be.
            if spans and array.address < spans[-1][1]:
                spans[-1][1] = max(spans[-1][1], array.end)
            else:
                spans.append([array.address, array.end])
        buffers: list[Buffer] = [DeviceBuffer(arrays, start, end - start) for start, end in spans]
        return buffers, [start for start, _ in spans]
    memories = {}
    for index, array in enumerate(arrays):
        if (memory := memory_holding(array)) is None:
            raise ValueError(
                f"tensors[{index}] is not in shared memory; put all on one GPU, allocate them with "
                "shared_tensor or shared_array, or use restore and store"
            )
        memories[memory.address] = memory
    bases = sorted(memories)
    return [_Memfd(memories[base].fileno()) for base in bases], bases
