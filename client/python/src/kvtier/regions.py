"""Memory that is registered with the daemon, and the places of segments in it."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from concurrent import futures
from typing import NamedTuple

from kvtier._arrays import Array, Strided, is_tensor, locate
from kvtier._connection import Connection
from kvtier._cuda.memory import DeviceBuffer
from kvtier._deadline import Deadline, never
from kvtier._region_memory import Buffer, Memfd, RegionMemory
from kvtier._session import Session
from kvtier.errors import CacheError, Code, detached
from kvtier.layout import Layout, Range, plane_of
from kvtier.memory import SharedMemory, memory_holding
from kvtier.routes import Route


class Region:
    """Memory that the daemon may copy to and from; see `Client.register` and `register_paged`.

    Dropping the last reference unregisters the region in the background. The memory stays
    allocated until the daemon has unmapped it.
    """

    def __init__(self, connection: Connection, memory: RegionMemory) -> None:
        self.layout = memory.layout
        self.memory = memory
        self._connection = connection
        self._finalizer = weakref.finalize(self, _unregister_later, connection, memory)
        self._finalizer.atexit = False

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()

    @property
    def gpu(self) -> str | None:
        """The UUID of the GPU that has the memory; None for host memory."""
        return self.memory.device.uuid if self.memory.device else None

    @property
    def route(self) -> Route | None:
        """How bytes get to and from the GPU. None for host memory, and without a daemon."""
        session = self._connection.attached()
        return session.route(self.memory) if session else None

    def unregister(self, timeout: float = 30) -> CacheError | None:
        """Returns None once the daemon has unmapped the region, whose transfers must have ended.

        After an error, call it again. Either way the region cannot be used any more.
        """
        self.memory.unregistered = True
        deadline = Deadline(timeout)
        if futures.wait(self.memory.copying.copy(), deadline.left).not_done:
            message = "the region is still in use by a transfer; end that and unregister it again"
            return CacheError(Code.FAILED_PRECONDITION, message)
        try:
            if session := self._connection.attached():
                session.unregister(self.memory.id, deadline)
        except CacheError as error:
            return detached(error)
        self._finalizer.detach()
        self.memory.buffers.clear()
        return None


def _unregister_later(connection: Connection, memory: RegionMemory) -> None:
    def unregister(session: Session) -> None:
        session.unregister(memory.id, never())  # A stalled daemon must still let go when it wakes.
        memory.buffers.clear()

    memory.unregistered = True
    connection.later(unregister)


class Placement(NamedTuple):
    """Where one segment lies in a region: in `blocks` or in `ranges`, not both."""

    position: int
    region: Region
    blocks: Sequence[int] = ()
    ranges: Sequence[Range] = ()
    group: int = 0


def memory_of_buffers(
    buffers: Sequence[SharedMemory | int | Array], layout: Layout
) -> RegionMemory:
    checked: list[Buffer] = []
    for buffer in buffers:
        if isinstance(buffer, SharedMemory | int):
            checked.append(Memfd(buffer if isinstance(buffer, int) else buffer.fileno()))
        elif (array := locate(buffer)).on_device and array.contiguous and array.size:
            checked.append(DeviceBuffer(buffer, array.address, array.size))
        else:
            raise ValueError(
                f"buffers[{len(checked)}] is not SharedMemory, a memfd or a contiguous device "
                "array; for other arrays use register_paged"
            )
    return RegionMemory(checked, layout, any(map(is_tensor, buffers)))


def memory_of_arrays(tensors: Sequence[Array], block_axis: int | Sequence[int]) -> RegionMemory:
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
    return RegionMemory(buffers, layout, any(map(is_tensor, tensors)))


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
    return [Memfd(memories[base].fileno()) for base in bases], bases
