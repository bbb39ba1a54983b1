"""Leased segments as arrays: in the daemon's memory where that is granted, or else a copy."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvtier import _background
from kvtier._arrays import Array, Bytes
from kvtier._deadline import Deadline, clean_up
from kvtier._host_staging import through_staging
from kvtier._session import Session, SessionScope
from kvtier.errors import CacheError, Code
from kvtier.leases import Lease, check_is_hit
from kvtier.results import Shortfall, failed_load, load_result_of
from kvtier.segments import Payload, Segment
from kvtier.v1 import cache_pb2 as pb

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.05


class ViewedSegment(NamedTuple):
    position: int
    group: int
    pieces: list[Array]
    """Flat bytes, usually one piece: read-only NumPy arrays, or device arrays in a GPU view."""


class View:
    """Some of a lease's segments, to be read before the view is closed.

    If the lease ends while the view is open, the daemon may put other segments in their place. So
    use what you read only if `close` returns True, or `held` is True after the `with` block.
    """

    def __init__(
        self, lease: Lease, request: pb.ViewRequest, connect: Callable[[], SessionScope]
    ) -> None:
        self.segments: list[ViewedSegment] = []
        self.end_position = lease.token.have
        """Where the next view starts; the lease's length when nothing is left."""
        self.held = False
        self._lease = lease
        self._is_copy = False
        self._close_later: weakref.finalize[..., View] | None = None
        try:
            check_is_hit(lease)
            scope = connect()
            if request.gpu or scope.session.attached.arena_view:
                self._open_in_place(scope, request)
            else:
                self._copy(scope, request)
        except CacheError as error:
            if self._close_later:
                self._close_later()
            self.segments, self.end_position = [], lease.token.have
            self.result = failed_load(lease.token.have, error)
            """With a shortfall or an error there is no next view."""

    def __enter__(self) -> View:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, timeout: float = 2) -> bool:
        self.segments = []
        if self._is_copy:
            self._is_copy, self.held = False, not self._lease.released
        elif self._close_later and self._close_later.detach():
            self.held = _close(self._session, self._id, Deadline(timeout))
        return self.held

    def _open_in_place(self, scope: SessionScope, request: pb.ViewRequest) -> None:
        session, deadline = scope.session, scope.deadline
        # The daemon does not wait for other views to close, as it cannot know that they will.
        retry_until, pause = Deadline(deadline.left / 2), _FIRST_PAUSE
        while True:
            reply = session.call("View", request, pb.ViewReply, deadline)
            self.result = load_result_of(reply.result)
            if self.result.shortfall != Shortfall.NO_ROOM or not retry_until.left:
                break
            _close(session, reply.view, deadline)
            time.sleep(min(pause, retry_until.left))
            pause = min(2 * pause, _LONGEST_PAUSE)
        self._session, self._id = session, reply.view
        self._close_later = weakref.finalize(self, _close_later, session, reply.view)
        self._close_later.atexit = False
        self.end_position = reply.end_position
        if not reply.segments:
            return
        tier = (
            session.gpu_pool(reply.gpu_pool, deadline) if request.gpu else session.arena(deadline)
        )
        for segment in reply.segments:
            pieces = [tier[e.offset_bytes : e.offset_bytes + e.size_bytes] for e in segment.extents]
            self.segments.append(ViewedSegment(segment.position, segment.group, pieces))

    def _copy(self, scope: SessionScope, request: pb.ViewRequest) -> None:
        """The copy is private, so a piece that is kept never shows a later transfer's bytes."""
        request.sizes_only = True
        reply = scope.session.call("View", request, pb.ViewReply, scope.deadline)
        size = sum(segment.extents[0].size_bytes for segment in reply.segments)
        try:
            flat = np.zeros(size, np.uint8)
        except MemoryError:
            message = f"cannot allocate {size} bytes for the view; lower max_bytes"
            raise CacheError(Code.RESOURCE_EXHAUSTED, message) from None
        wanted: list[tuple[int, Bytes, int]] = []
        for segment in reply.segments:
            (extent,) = segment.extents
            piece = flat[extent.offset_bytes : extent.offset_bytes + extent.size_bytes]
            wanted.append((segment.position, piece, segment.group))
        self.result, self.end_position = load_result_of(reply.result), reply.end_position
        if wanted:
            targets = [Payload(Segment(*each), writing=True) for each in wanted]
            self.result = through_staging(scope, self._lease, targets, request.shard)
        if not self.result.complete:
            self.end_position = self.result.valid_length
        for position, piece, group in wanted:
            if position < self.end_position:
                piece.flags.writeable = False
                self.segments.append(ViewedSegment(position, group, [piece]))
        self._is_copy = True


def _close_later(session: Session, view_id: int) -> None:
    if not session.closed:
        _background.defer(lambda: _close(session, view_id, clean_up()))


def _close(session: Session, view_id: int, deadline: Deadline) -> bool:
    request = pb.CloseViewRequest(view=view_id)
    try:
        return session.call("CloseView", request, pb.CloseViewReply, deadline).held
    except CacheError:
        return False
