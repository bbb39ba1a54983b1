"""Shared memory for the restored KV of a model on the CPU, so that only the daemon copies it.

New memory takes longer to get than to fill. A cache replaces its tensors in its next forward pass,
so one room serves request after request. It is reused only when no tensor over it is left, and it
is abandoned if the daemon may still write into it.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Sequence

import torch

from kvtier._arrays import host_bytes
from kvtier._deadline import Deadline
from kvtier.client import Client
from kvtier.errors import CacheError
from kvtier.layout import Layout, Plane
from kvtier.leases import Lease
from kvtier.memory import SharedMemory
from kvtier.regions import Placement
from kvtier.results import LoadResult
from kvtier.transformers._kv import ModelKv
from kvtier.transformers._span import Span

MOST_BYTES = 1 << 30
"""The room stays allocated between requests, so a larger hit goes without it."""
_GROWTH = 1.5
_ALIGNMENT = 64


class _Loan:
    """What the tensors of one restore keep alive."""

    def __init__(self, memories: Sequence[SharedMemory]) -> None:
        self.memories = memories
        _shared_loans.add(self)


class _GroupRoom:
    """Has a plane for each tensor of a group. A block is one head's share of one segment."""

    def __init__(
        self, client: Client, likes: Sequence[torch.Tensor], step: int, count: int, timeout: float
    ) -> None:
        self.heads = likes[0].shape[1]
        self.planes: list[Plane] = []
        blocks, size = self.heads * count, 0
        for like in likes:
            run = step * like.shape[3] * like.itemsize
            self.planes.append(Plane(0, size, run, run))
            size += -(-blocks * run // _ALIGNMENT) * _ALIGNMENT
        self.memory = SharedMemory(size)
        self.region = client.register([self.memory], Layout(blocks, self.planes), timeout=timeout)

    def placements(self, group: int, positions: range) -> list[Placement]:
        count = len(positions)
        return [
            Placement(position, self.region, range(at, self.heads * count, count), group=group)
            for at, position in enumerate(positions)
        ]


class Room:
    """For the KV of one ModelKv. Thread-safe."""

    def __init__(self, client: Client, kv: ModelKv) -> None:
        self._client = client
        self._kv = kv
        self._likes: list[list[torch.Tensor]] = [[] for _ in kv.groups]
        for layer in kv.layers.values():
            self._likes[layer.group] += layer.empty
        self._fits = all(
            like.is_cpu and like.shape[3] and like.shape[1] == likes[0].shape[1]
            for likes in self._likes
            for like in likes
        )
        self._lock = threading.Lock()
        self._groups: list[_GroupRoom] = []
        self._length = 0
        self._loan: weakref.ref[_Loan] | None = None
        self._era = _era

    def restore(
        self, lease: Lease, length: int, deadline: Deadline
    ) -> tuple[Span, LoadResult] | None:
        """None if the room is in use, or cannot take this hit."""
        if not self._fits or not self._lock.acquire(blocking=False):
            return None
        try:
            if (self._loan and self._loan()) or not self._prepare(length, deadline):
                return None
            return self._load(lease, length, deadline)
        finally:
            self._lock.release()

    def _positions(self, length: int) -> list[range]:
        """What a hit of this length has of each group."""
        windows = (group.window_segments or length for group in self._kv.groups)
        return [range(max(0, length - window), length) for window in windows]

    def _size(self, length: int) -> int:
        pairs = zip(self._positions(length), self._kv.segment_bytes, strict=True)
        return sum(len(positions) * size for positions, size in pairs)

    def _prepare(self, length: int, deadline: Deadline) -> bool:
        if self._era is not _era:  # Another process may have tensors over this memory.
            self._groups, self._length, self._era = [], 0, _era
        if length <= self._length:
            return True
        if self._size(length) > MOST_BYTES:
            return False
        length = max(length, int(self._length * _GROWTH))
        while self._size(length) > MOST_BYTES:
            length -= 1
        self._groups, self._length = [], 0
        try:
            self._groups = [
                _GroupRoom(self._client, likes, self._kv.step, len(positions), deadline.left)
                for likes, positions in zip(self._likes, self._positions(length), strict=True)
            ]
        except (CacheError, OSError):
            return False
        self._length = length
        return True

    def _load(self, lease: Lease, length: int, deadline: Deadline) -> tuple[Span, LoadResult]:
        groups, capacity, positions = self._groups, self._length, self._positions(length)
        places = [
            place
            for number, room in enumerate(groups)
            for place in room.placements(number, positions[number])
        ]
        places.sort(key=lambda place: place.position)
        self._groups, self._length = [], 0  # Until it is certain that the daemon has let go.
        load = self._client.load(lease, places, timeout=deadline.left)
        span = self._lend(groups, positions)
        result = load.result()
        if load.blocks_free.done():
            self._groups, self._length = groups, capacity
        return span, result

    def _lend(self, groups: Sequence[_GroupRoom], positions: Sequence[range]) -> Span:
        """Each tensor is contiguous and has a storage of its own, as if torch had allocated it."""
        loan, step = _Loan([room.memory for room in groups]), self._kv.step
        self._loan = weakref.ref(loan)
        planes = [iter(room.planes) for room in groups]

        def tensor(group: int, like: torch.Tensor) -> torch.Tensor:
            room, plane, count = groups[group], next(planes[group]), len(positions[group])
            address, size = room.memory.address + plane.offset, room.heads * count * plane.run
            flat = torch.from_numpy(host_bytes(loan, address, size))
            return flat.view(like.dtype).view(1, room.heads, count * step, -1)

        states = {
            index: (tensor(group, keys), tensor(group, values))
            for index, (group, _, (keys, values)) in self._kv.layers.items()
        }
        return Span(states, positions[0].stop * step)


def _begin_era() -> None:
    """After a fork, neither process may see what the other writes into a restored tensor."""
    global _era
    _era = object()
    while _shared_loans:
        with contextlib.suppress(KeyError):  # The last one has just been collected.
            for memory in _shared_loans.pop().memories:
                memory._stop_sharing()


_shared_loans: weakref.WeakSet[_Loan] = weakref.WeakSet()
_era = object()
"""Changes with every fork."""
os.register_at_fork(before=_begin_era)
