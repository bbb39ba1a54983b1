"""Synchronous restores into private memory. All raise CacheError."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvtier._arrays import Bytes
from kvtier._host_copies import HostCopies
from kvtier._host_staging import is_in_ram, through_staging
from kvtier._pipelines import BATCH_BYTES
from kvtier._session import SessionScope
from kvtier.errors import CacheError, Code, no_result
from kvtier.leases import Lease
from kvtier.results import LoadResult, Shortfall, Tier, add_timings, load_result_of
from kvtier.segments import Payload
from kvtier.v1 import cache_pb2 as pb
from kvtier.views import View


class _Filler:
    """Puts the segments that the daemon offers where the caller wants them, and skips others."""

    def __init__(self, targets: Sequence[Payload]) -> None:
        self.missing: dict[tuple[int, int], list[Payload]] = {}
        for target in sorted(targets, key=lambda target: target.position):
            self.missing.setdefault((target.position, target.group), []).append(target)
        self._end = max(target.position for target in targets) + 1

    @property
    def next_position(self) -> int:
        return next(iter(self.missing))[0]

    def fill(self, position: int, group: int, pieces: Sequence[Bytes], copies: HostCopies) -> None:
        size = sum(map(len, pieces))
        for target in self.missing.pop((position, group), ()):
            if target.size != size:
                raise CacheError(
                    Code.INVALID_ARGUMENT,
                    f"the target at position {position} has room for {target.size} bytes, but the "
                    f"segment has {size}",
                )
            target.fill(pieces, copies)

    def result(self, last: LoadResult) -> LoadResult:
        """`last` is the daemon's word on all that it offered."""
        if not self.missing:
            return LoadResult(self._end, timings=last.timings)
        if last.shortfall != Shortfall.NONE and last.valid_length <= self.next_position:
            return last
        position, group = next(iter(self.missing))
        message = f"position {position} of group {group} is not in the lease"
        raise CacheError(Code.OUT_OF_RANGE, message)


def restore(
    scope: SessionScope, lease: Lease, targets: Sequence[Payload], shard: int
) -> LoadResult:
    # A view of what the SSD has would keep RAM from other restores until it is closed.
    if scope.session.attached.arena_view and not lease.hit.positions_in(Tier.SSD):
        return _from_views(scope, lease, targets, shard)
    return through_staging(scope, lease, targets, shard)


def _from_views(
    scope: SessionScope, lease: Lease, targets: Sequence[Payload], shard: int
) -> LoadResult:
    filler = _Filler(targets)
    last = LoadResult(0)
    position = 0
    # Small views let the SSD read ahead during the copies. In RAM they would only add calls.
    view_bytes = BATCH_BYTES * (8 if is_in_ram(lease) else 1)
    while filler.missing and last.complete and position <= filler.next_position < lease.length:
        request = pb.ViewRequest(
            lease=lease.token.id,
            shard=shard,
            first_position=filler.next_position,
            max_bytes=view_bytes,
        )
        view = View(lease, request, lambda: scope)
        if view.result.error:
            return view.result
        with HostCopies() as copies:
            for segment in view.segments:
                filler.fill(*segment, copies)
        if not view.close(scope.deadline.left):
            message = "the lease ended, or the daemon stopped answering, during the restore"
            raise CacheError(Code.ABORTED, message)
        last = replace(view.result, timings=add_timings(last.timings, view.result.timings))
        position = view.end_position
    return filler.result(last)


def read(scope: SessionScope, lease: Lease, targets: Sequence[Payload], shard: int) -> LoadResult:
    session, deadline = scope.session, scope.deadline
    filler = _Filler(targets)
    request = pb.ReadRequest(
        worker_token=session.token,
        lease=lease.token.id,
        shard=shard,
        first_position=filler.next_position,
    )
    partial: dict[tuple[int, int], list[Bytes]] = {}
    with session.channel.stream("Read", request, pb.ReadReply, deadline) as replies:
        for reply in replies:
            if reply.HasField("result"):
                return filler.result(load_result_of(reply.result))
            if not filler.missing:  # The lease has more than was asked for.
                return filler.result(LoadResult(0))
            chunk = reply.chunk
            place, piece = (chunk.position, chunk.group), np.frombuffer(chunk.data, np.uint8)
            partial.setdefault(place, []).append(piece)
            if chunk.offset_bytes + len(piece) == chunk.segment_bytes:
                with HostCopies() as copies:
                    filler.fill(*place, partial.pop(place), copies)
    raise no_result()
