"""Memory that is registered with the daemon, and the places of segments in it."""

from __future__ import annotations

import functools
import os
import secrets
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvtier._arrays import Array, Strided, is_tensor, locate
from kvtier._connection import Connection
from kvtier._cuda.memory import DeviceBuffer
from kvtier._deadline import Deadline, never
from kvtier._memfd import cannot_shrink
from kvtier._session import Session
from kvtier.errors import CacheError, detached
from kvtier.layout import Layout, Range, layout_message, plane_of
from kvtier.memory import SharedMemory, memory_holding
from kvtier.v1 import cache_pb2 as pb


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
        unregister = functools.partial(_unregister, self.id, self._buffers)
        self._finalizer = weakref.finalize(self, connection.later, unregister)
        self._finalizer.atexit = False

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    def unregister(self, timeout: float = 30) -> CacheError | None:
        """Returns None once the daemon has unmapped the region, whose transfers must have ended.

        After an error it can be called again. Either way the region cannot be used any more.
        """
        self.unregistered = True
        try:
            if session := self._connection.attached():
                session.unregister(self.id, Deadline(timeout))
        except CacheError as error:
            return detached(error)
        self._finalizer.detach()
        self._buffers.clear()
        return None

    def is_still_mapped(self) -> bool:
        return all(isinstance(each, _Memfd) or each.is_still_mapped() for each in self._buffers)

    def register_request(self, give: Callable[[int], int]) -> pb.RegisterRequest:
        buffers = [buffer.describe(give) for buffer in self._buffers]
        return pb.RegisterRequest(region=self.id, layout=self._layout, buffers=buffers)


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
