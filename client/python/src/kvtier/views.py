"""Leased segments, read in place from the daemon's memory."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from kvtier._arrays import Array
from kvtier._connection import Connection
from kvtier._deadline import Deadline, clean_up
from kvtier._session import Session
from kvtier.errors import CacheError
from kvtier.leases import Lease, check_is_hit
from kvtier.results import failed_load, load_result_of
from kvtier.v1 import cache_pb2 as pb


class ViewedSegment(NamedTuple):
    position: int
    group: int
    pieces: list[Array]
    """Flat bytes, usually one piece: read-only NumPy arrays, or device arrays in a GPU view."""


class View:
    """If the lease ends meanwhile, other segments can replace these.

    So what was read counts only if `close` returns True, or `held` is True after the `with` block.
    """

    def __init__(
        self, connection: Connection, lease: Lease, request: pb.ViewRequest, deadline: Deadline
    ) -> None:
        self.segments: list[ViewedSegment] = []
        self.end_position = lease.token.have
        """Where the next view starts; the lease's length when nothing is left."""
        self.held = False
        self._lease = lease
        self._close_later: weakref.finalize[..., View] | None = None
        try:
            check_is_hit(lease)
            session = self._session = connection.current(deadline)
            tier = session.gpu_pool() if request.gpu else session.arena(deadline)
            reply = session.call("View", request, pb.ViewReply, deadline)
        except CacheError as error:
            self.result = failed_load(lease.token.have, error)
            """With a shortfall or an error there is no next view."""
            return
        self._id = view_id = reply.view

        def close(current: Session) -> bool:
            # A view's id means something only to the session that opened it.
            return current is session and _close(session, view_id, clean_up())

        self._close_later = weakref.finalize(self, connection.later, close)
        self._close_later.atexit = False
        self.result = load_result_of(reply.result)
        self.end_position = reply.end_position
        for segment in reply.segments:
            pieces = [tier[e.offset_bytes : e.offset_bytes + e.size_bytes] for e in segment.extents]
            self.segments.append(ViewedSegment(segment.position, segment.group, pieces))

    def __enter__(self) -> View:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self, timeout: float = 2) -> bool:
        self.segments = []
        if self._close_later and self._close_later.detach():
            self.held = _close(self._session, self._id, Deadline(timeout))
        return self.held


def _close(session: Session, view_id: int, deadline: Deadline) -> bool:
    request = pb.CloseViewRequest(view=view_id)
    try:
        return session.call("CloseView", request, pb.CloseViewReply, deadline).held
    except CacheError:
        return False
