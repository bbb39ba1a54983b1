"""Staging areas: regions that stand between the daemon and memory that it does not touch."""

from __future__ import annotations

import functools
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from kvtier import _background
from kvtier._arrays import Bytes
from kvtier._deadline import Deadline, never
from kvtier._scope import CHECK_SECONDS, Scope
from kvtier.errors import CacheError, Code
from kvtier.memory import SharedMemory
from kvtier.v1 import cache_pb2 as pb

if TYPE_CHECKING:
    from kvtier._session import Session

Describe = Callable[[Callable[[int], int]], pb.Buffer]


class Staged(Protocol):
    """A segment on its way through an area."""

    @property
    def position(self) -> int: ...
    @property
    def group(self) -> int: ...
    @property
    def size(self) -> int: ...


class Area:
    """Registered with one session, until its last reference goes.

    It is shared by descriptor, so the daemon may go on writing into it after that.
    """

    start = 0
    """Where in its buffer the `size` bytes begin."""

    def __init__(
        self,
        session: Session,
        size: int,
        describe: Describe,
        deadline: Deadline,
        mark: pb.Staging | None = None,
    ) -> None:
        self.size = size
        self.id = secrets.randbits(64) or 1
        buffer = describe(functools.partial(session.give, deadline))
        weakref.finalize(self, _unregister_later, session, self.id).atexit = False
        request = pb.RegisterRequest(region=self.id, buffers=[buffer], staging=mark)
        session.call("Register", request, pb.RegisterReply, deadline)


def _unregister_later(session: Session, region_id: int) -> None:
    if not session.closed:
        _background.defer(lambda: session.send_unregister(region_id, never()))


class HostArea(Area):
    # Large arrays from malloc begin 16 bytes into a page. On AMD processors, memcpy from the start
    # of a page to there is four times slower than from the middle of one.
    start = 2048

    def __init__(
        self, session: Session, size: int, deadline: Deadline, mark: pb.Staging | None = None
    ) -> None:
        try:
            self.memory = memory = SharedMemory(self.start + size)
        except OSError as error:
            message = f"cannot allocate {size} bytes for staging: {error}"
            raise CacheError(Code.RESOURCE_EXHAUSTED, message) from None
        super().__init__(
            session, size, lambda give: pb.Buffer(memfd=give(memory.fileno())), deadline, mark
        )

    def slots(self, segments: Sequence[Staged]) -> Iterator[Bytes]:
        """Where the segments lie: back to back."""
        flat, offset = self.memory.bytes, self.start
        for segment in segments:
            yield flat[offset : offset + segment.size]
            offset += segment.size


class Sized(Protocol):
    @property
    def size(self) -> int: ...


Kind = TypeVar("Kind", bound=Sized)


class AreaPool(Generic[Kind]):
    """Makes areas on demand and lends them to transfers, in order of arrival. Thread-safe.

    It keeps `usual` areas. It goes up to `most` only for transfers that would otherwise have none.
    """

    def __init__(self, create: Callable[[int, Deadline], Kind], usual: int, most: int) -> None:
        self._create = create
        self._usual = usual
        self._most = most
        self._changed = threading.Condition()
        self._idle: list[Kind] = []
        self._lent = 0
        self._waiting: deque[Scope] = deque()

    def take(self, size: int, scope: Scope) -> Kind:
        """For a transfer that has no area. One that has must not wait, and uses `take_spare`."""
        with self._changed:
            self._waiting.append(scope)
            try:
                while self._waiting[0] is not scope or self._lent >= self._most:
                    scope.check("a staging area")
                    self._changed.wait(min(scope.deadline.left, CHECK_SECONDS))
            finally:
                self._waiting.remove(scope)
                self._changed.notify_all()
            self._lent += 1
        return self._lend(size, scope.deadline)

    def take_spare(self, size: int, scope: Scope) -> Kind | None:
        with self._changed:
            if self._waiting or self._lent >= self._usual:
                return None
            self._lent += 1
        try:
            return self._lend(size, scope.deadline)
        except CacheError:  # The transfer goes on with the areas that it has.
            return None

    def give_back(self, area: Kind | None) -> None:
        """Only once nothing writes into it any more."""
        with self._changed:
            self._lent -= 1
            if area:
                self._idle.append(area)
                self._idle.sort(key=lambda area: area.size, reverse=True)
                del self._idle[self._usual :]
            self._changed.notify_all()

    def close(self) -> None:
        """Frees the idle areas, and the others as they come back."""
        with self._changed:
            self._usual = 0
            self._idle.clear()

    def _lend(self, size: int, deadline: Deadline) -> Kind:
        with self._changed:
            if self._idle and self._idle[0].size >= size:
                # The last that fits is the smallest, and the one most likely to be in a CPU cache.
                return self._idle.pop(sum(area.size >= size for area in self._idle) - 1)
            del self._idle[max(0, self._usual - self._lent) :]
        try:
            return self._create(size, deadline)
        except BaseException:
            self.give_back(None)
            raise


def host_areas(session: Session) -> AreaPool[HostArea]:
    """For `restore`, `store` and `view`, whose threads should not wait for each other."""

    def create(size: int, deadline: Deadline) -> HostArea:
        # Rounded up, so that slowly growing requests do not each need a new area.
        step = min(1 << (size - 1).bit_length(), 4 << 20)
        return HostArea(session, -(-size // step) * step, deadline)

    return AreaPool(create, usual=4, most=64)
