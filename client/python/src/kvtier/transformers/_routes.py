"""The ways between a model's tensors and the daemon."""

from collections.abc import Sequence
from typing import Protocol

from kvtier.client import Client
from kvtier.leases import Lease
from kvtier.namespace import Namespace
from kvtier.results import LoadResult, PublishResult
from kvtier.segments import Segment
from kvtier.transformers._kv import GroupKv


class Route(Protocol):
    """A fault is the `error` of a result. Neither call touches the tensors after it returns."""

    def restore(self, lease: Lease, targets: Sequence[GroupKv]) -> LoadResult: ...

    def store(
        self, space: Namespace, keys: Sequence[bytes], sources: Sequence[GroupKv]
    ) -> PublishResult:
        """The outcomes are ordered by position and then by group. They may end at a gap."""
        ...


class HostRoute:
    """Copies through host memory."""

    def __init__(self, client: Client, timeout: float) -> None:
        self._client = client
        self._timeout = timeout

    def restore(self, lease: Lease, targets: Sequence[GroupKv]) -> LoadResult:
        return self._client.restore(lease, _segments(targets), timeout=self._timeout)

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
