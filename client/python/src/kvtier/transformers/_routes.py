"""The ways between a model's tensors and the daemon."""

from collections.abc import Sequence
from typing import Protocol

from kvtier._deadline import Deadline
from kvtier.client import Client
from kvtier.leases import Lease
from kvtier.namespace import Namespace
from kvtier.results import LoadResult, PublishResult
from kvtier.segments import Segment
from kvtier.transformers._kv import GroupKv, ModelKv
from kvtier.transformers._room import Room
from kvtier.transformers._span import Span


class Route(Protocol):
    """A fault is the `error` of a result. No tensor with valid KV is touched after a call."""

    def restore(self, lease: Lease, kv: ModelKv, length: int) -> tuple[Span, LoadResult]:
        """New tensors for the lease's first `length` segments, and how many of those are valid."""
        ...

    def store(
        self, space: Namespace, keys: Sequence[bytes], sources: Sequence[GroupKv]
    ) -> PublishResult:
        """The outcomes are ordered by position and then by group. They may end at a gap."""
        ...


class HostRoute:
    """Copies through host memory, apart from the restores that `room` takes."""

    def __init__(self, client: Client, timeout: float, room: Room | None) -> None:
        self._room = room
        self._client = client
        self._timeout = timeout

    def restore(self, lease: Lease, kv: ModelKv, length: int) -> tuple[Span, LoadResult]:
        deadline = Deadline(self._timeout)
        if self._room and (restored := self._room.restore(lease, length, deadline)):
            return restored
        span = kv.allocate(length)
        targets = _segments(kv.by_group(span))
        return span, self._client.restore(lease, targets, timeout=deadline.left)

    def store(
        self, space: Namespace, keys: Sequence[bytes], sources: Sequence[GroupKv]
    ) -> PublishResult:
        return self._client.store(space, keys, _segments(sources), timeout=self._timeout)


def _segments(groups: Sequence[GroupKv]) -> list[Segment]:
    segments = [
        Segment(position, parts, group)
        for group, (first, tensors, _) in enumerate(groups)
        for position, parts in enumerate(zip(*tensors, strict=True), first)
    ]
    return sorted(segments, key=lambda segment: segment.position)
