"""Staging areas: regions that the client allocates for memory that the daemon must not touch.

The daemon copies to and from an area, and the client copies between the area and the caller's
memory. If a transfer times out, the client can leave the area to the daemon and return at once.
"""

import functools
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

from kvtier import _background
from kvtier._arrays import Bytes
from kvtier._attachment import Attachment
from kvtier._deadline import Deadline, never
from kvtier._scope import CHECK_SECONDS, Scope
from kvtier.errors import CacheError, Code
from kvtier.memory import SharedMemory
from kvtier.v1 import cache_pb2 as pb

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
    """Stays registered with one run of the daemon until its last reference is dropped.

    The daemon has its own descriptor of the memory, so a late write after that harms nothing.
    """

    start = 0
    """Where in its buffer the `size` bytes begin."""

    def __init__(
        self,
        attachment: Attachment,
        size: int,
        describe: Describe,
        deadline: Deadline,
        mark: pb.Staging | None = None,
    ) -> None:
        self.size = size
        self.id = secrets.randbits(64) or 1
        buffer = describe(functools.partial(attachment.give, deadline))
        weakref.finalize(self, _unregister_later, attachment, self.id).atexit = False
        request = pb.RegisterRequest(region=self.id, buffers=[buffer], staging=mark)
        attachment.call("Register", request, pb.RegisterReply, deadline)


def _unregister_later(attachment: Attachment, region_id: int) -> None:
    if not attachment.closed:
        _background.defer(lambda: attachment.send_unregister(region_id, never()))


class HostArea(Area):
    # Large arrays from malloc begin 16 bytes into a page. On AMD processors, memcpy from the start
    # of a page to there is four times slower than from the middle of one.
    start = 2048

    def __init__(
        self, attachment: Attachment, size: int, deadline: Deadline, mark: pb.Staging | None = None
    ) -> None:
        try:
            self.memory = memory = SharedMemory(self.start + size)
        except OSError as error:
            message = f"cannot allocate {size} bytes for staging: {error}"
            raise CacheError(Code.RESOURCE_EXHAUSTED, message) from None
        super().__init__(
            attachment, size, lambda give: pb.Buffer(memfd=give(memory.fileno())), deadline, mark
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
        """Waits for an area.

        A transfer that already holds an area must call `try_take` instead. Otherwise two transfers
        could each wait for the area that the other holds.
        """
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

    def try_take(self, size: int, scope: Scope) -> Kind | None:
        with self._changed:
            if self._waiting or self._lent >= self._usual:
                return None
            self._lent += 1
        try:
            return self._lend(size, scope.deadline)
        except CacheError:  # The transfer goes on with the areas that it has.
            return None

    def give_back(self, area: Kind | None) -> None:
        """Call this only once neither the daemon nor the client writes into the area."""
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


def host_areas(attachment: Attachment) -> AreaPool[HostArea]:
    """For `restore`, `store` and `view`, whose threads should not wait for each other."""

    def create(size: int, deadline: Deadline) -> HostArea:
        # Rounded up, so that slowly growing requests do not each need a new area.
        step = min(1 << (size - 1).bit_length(), 4 << 20)
        return HostArea(attachment, -(-size // step) * step, deadline)

    return AreaPool(create, usual=4, most=64)
