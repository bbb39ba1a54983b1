"""Follows which positions of a namespace are stored, as a request router must."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvtier._channel import Canceller
from kvtier._connection import Connection
from kvtier._deadline import Deadline
from kvtier.errors import CacheError, Code, detached, no_result
from kvtier.namespace import Namespace
from kvtier.results import Reset
from kvtier.v1 import cache_pb2 as pb

_OPEN_SECONDS = 10
_RETRY_SECONDS = 0.25
_RETRY_REFUSAL_SECONDS = 2


class WatchedPosition(NamedTuple):
    """A position's whole state, which replaces any earlier one; cache.proto has the details."""

    key: bytes
    parent: bytes
    """Empty at the start of a prompt, and while no worker has named the parent."""
    stored: bool
    """If False, the position is gone, and only `key` is set."""
    in_ram: bool
    on_ssd: bool
    has_every_group: bool
    note: bytes


@dataclass(frozen=True)
class WatchUpdate:
    reset: Reset = Reset.NONE
    """Unless it is NONE, forget all earlier positions before applying these."""
    positions: tuple[WatchedPosition, ...] = ()
    ends_snapshot: bool = False
    """Every stored position has now come since the latest reset."""
    error: CacheError | None = None
    """Why the reset is LOST."""


class Watch:
    """From `Client.watch`. One thread iterates over it, and any thread may close it.

    It gives a snapshot, parents first, and then the changes. If the daemon goes or refuses, one
    update has the reset LOST, and a new snapshot begins when the daemon serves the namespace again.
    The iteration ends when the watch or its client is closed, or the model is invalidated.
    """

    def __init__(self, connection: Connection, space: Namespace) -> None:
        self._connection = connection
        self._space = space
        self._canceller = Canceller()
        self._closed = threading.Event()

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        self._canceller.cancel()

    def __iter__(self) -> Iterator[WatchUpdate]:
        is_lost = False
        while self._is_open():
            try:
                for update in self._updates():
                    is_lost = False
                    yield update
                failure = no_result()
            except CacheError as error:
                failure = detached(error)
            if not is_lost and self._is_open():
                is_lost = True
                yield WatchUpdate(Reset.LOST, error=failure)
            if failure.code == Code.FAILED_PRECONDITION:
                return
            is_absent = failure.code in (Code.UNAVAILABLE, Code.CANCELLED)
            self._closed.wait(_RETRY_SECONDS if is_absent else _RETRY_REFUSAL_SECONDS)

    def _is_open(self) -> bool:
        return not self._closed.is_set() and not self._connection.is_closed

    def _updates(self) -> Iterator[WatchUpdate]:
        deadline = Deadline(_OPEN_SECONDS)
        session = self._connection.current(deadline)
        session.namespaces.open(self._space, deadline)
        request = pb.WatchRequest(worker_token=session.token, namespace_id=self._space.id)
        with session.channel.stream("Watch", request, pb.WatchReply, None) as replies:
            self._canceller.watch(replies.call)
            for reply in replies:
                positions = tuple(map(_position_of, reply.positions))
                yield WatchUpdate(Reset(reply.reset), positions, reply.ends_snapshot)


def _position_of(message: pb.WatchedPosition) -> WatchedPosition:
    return WatchedPosition._make(getattr(message, name) for name in WatchedPosition._fields)
