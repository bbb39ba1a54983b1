"""Leases, which keep a hit in the cache until it has been loaded."""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

from kvtier import _background
from kvtier._connection import Connection
from kvtier._deadline import Deadline
from kvtier._session import Session
from kvtier.errors import CacheError, Code, detached
from kvtier.results import NO_MISS, Decline, Hit, Miss


class LeaseToken(NamedTuple):
    """Three integers that let another worker, such as another rank, load by a lease."""

    id: int
    have: int
    length: int


class Ownership:
    """Shared by the handles on one acquired lease. The last to go releases it in the background."""

    def __init__(self, table: LeaseTable, session: Session, lease_id: int) -> None:
        self.release_later = weakref.finalize(self, table.release_later, session, lease_id)
        self.release_later.atexit = False


class LeaseTable:
    """A client's acquired leases. Calls with one request id are given the same lease."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._owned: weakref.WeakValueDictionary[int, Ownership] = weakref.WeakValueDictionary()
        self._releasing: dict[int, threading.Event] = {}

    def own(self, session: Session, lease_id: int) -> Ownership:
        ownership = self._owned.get(lease_id)
        if ownership is None or not ownership.release_later.alive:
            ownership = self._owned[lease_id] = Ownership(self, session, lease_id)
        return ownership

    def release_later(self, session: Session, lease_id: int) -> None:
        def release() -> None:
            try:
                session.release(lease_id)
            finally:
                self._releasing.pop(lease_id, None)
                done.set()

        if session is self._connection.attached():
            done = self._releasing[lease_id] = threading.Event()
            _background.defer(release)

    def await_releases(self, deadline: Deadline) -> None:
        """Waits for the releases that run in the background.

        An acquire with a known request id gets the same lease again, which a late release would
        then end.
        """
        if self._connection.attached():
            for done in self._releasing.copy().values():
                done.wait(deadline.left)


class Lease:
    """The answer of `Client.acquire`: a miss, or a hit that the daemon keeps for this worker.

    A lease ends with `release`, at the end of its `with` block, when its last reference is
    dropped, or when it expires.
    """

    def __init__(
        self,
        token: LeaseToken,
        hit: Hit,
        connection: Connection,
        ownership: Ownership | None = None,
        declined: Decline = Decline.NONE,
        miss: Miss = NO_MISS,
    ) -> None:
        self.token = token
        self.hit = hit
        self.declined = declined
        """Why the hit is shorter than what is stored."""
        self.miss = miss
        """Why what is stored is shorter than the prompt."""
        self._connection = connection
        self._ownership = ownership

    @property
    def length(self) -> int:
        return self.token.length

    @property
    def is_hit(self) -> bool:
        return self.token.length > self.token.have

    @property
    def error(self) -> CacheError | None:
        """Why the daemon could not be asked. A plain miss has none."""
        return self.hit.error

    @property
    def released(self) -> bool:
        """Whether this client has ended it."""
        return self._ownership is not None and not self._ownership.release_later.alive

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, *_: object) -> None:
        self.release_later()

    def release(self) -> bool:
        """Ends the lease, waiting up to 2 seconds. Returns whether it had held until now.

        It does nothing to a miss, or to a lease that was joined.
        """
        session = self._connection.attached()
        if not session or not self._ownership or not self._ownership.release_later.detach():
            return False
        try:
            return session.release(self.token.id)
        except CacheError:
            return False

    def release_later(self) -> None:
        """Ends an acquired lease without blocking."""
        if self._ownership:
            self._ownership.release_later()


def check_is_hit(lease: Lease) -> None:
    if lease.error:
        raise detached(lease.error)
    if not lease.is_hit:
        raise CacheError(Code.NOT_FOUND, "the lease is a miss, so there is nothing to load")
