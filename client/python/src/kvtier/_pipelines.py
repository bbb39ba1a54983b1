"""Transfers through staging areas, in which the daemon's copies overlap the client's own.

Segments go in batches, in order of position, and lie back to back in their area. `run` raises
CacheError. Whether it does or not, `drain` must follow.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from kvtier import _background, _calls
from kvtier._areas import AreaPool, Staged
from kvtier._attachment import Attachment
from kvtier._cuda.streams import Event
from kvtier._scope import Scope
from kvtier.errors import CacheError, Code
from kvtier.namespace import Namespace
from kvtier.results import GAPS, LoadResult, Outcome, PublishResult, add_timings, failed_publish
from kvtier.v1 import cache_pb2 as pb

BATCH_BYTES = 32 << 20
DEPTH = 3
"""How many areas one transfer uses at a time."""

Segment = TypeVar("Segment", bound=Staged)


@dataclass(frozen=True)
class Mover(Generic[Segment]):
    """The client's half of a transfer."""

    areas: AreaPool[Any]
    batch_bytes: int
    """A larger segment goes alone."""
    copy: Callable[[Any, Sequence[Segment]], Event | None]
    """Between an area and the segments' places. With an event, the copy has only been queued."""
    queue_depth: int = 1
    """How many copies should be queued at a time."""
    await_start: Callable[[], None] = lambda: None
    """Waits until the segments' places may be touched."""
    synchronize: Callable[[], None] = lambda: None
    """Waits for all that has been queued."""


class _Batch(NamedTuple):
    indices: list[int]
    segments: list[Any]
    size: int


class _Pipeline(Generic[Segment]):
    def __init__(self, scope: Scope, mover: Mover[Segment]) -> None:
        self._scope = scope
        self._mover = mover
        self._todo: deque[_Batch] = deque()
        self._copying: deque[tuple[_Batch, Any, Event | None]] = deque()
        # Until it may copy, it leaves an area to transfers whose streams are not as far behind.
        self._depth = DEPTH - 1

    @property
    def is_copying(self) -> bool:
        """Whether the client's copies may still touch the caller's memory."""
        return bool(self._copying)

    def drain(self) -> None:
        """Waits, without a deadline, until the client's own copies have ended."""
        if self._copying:
            with contextlib.suppress(CacheError):  # A context that has failed runs nothing more.
                self._mover.synchronize()
        while self._copying:
            self._mover.areas.give_back(self._copying.popleft()[1])

    def _cut_into_batches(self, segments: Sequence[Segment]) -> None:
        indices: list[int] = []
        size = 0
        for index in sorted(range(len(segments)), key=lambda index: segments[index].position):
            if indices and size + segments[index].size > self._mover.batch_bytes:
                self._todo.append(_Batch(indices, [segments[i] for i in indices], size))
                indices, size = [], 0
            indices.append(index)
            size += segments[index].size
        self._todo.append(_Batch(indices, [segments[i] for i in indices], size))

    def _area_for_next(self, with_daemon: int) -> Any:
        held = with_daemon + len(self._copying)
        if not self._todo or held >= self._depth:
            return None
        areas = self._mover.areas
        return (areas.try_take if held else areas.take)(self._todo[0].size, self._scope)

    def _start_copy(self, batch: _Batch, area: Any) -> None:
        try:
            self._mover.await_start()
            self._scope.check("the transfer")
        except BaseException:
            self._mover.areas.give_back(area)
            raise
        self._depth = DEPTH
        self._copying.append((batch, area, None))  # A copy that raises may be queued in part.
        if batch.segments:
            self._copying[-1] = (batch, area, self._mover.copy(area, batch.segments))

    def _end_copy(self) -> tuple[_Batch, Any]:
        if event := self._copying[0][2]:
            self._scope.wait_until(event.is_done)
        return self._copying.popleft()[:2]


def _place(messages: Any, batch: _Batch, area: Any) -> None:
    offset = area.start
    for segment in batch.segments:
        message = messages.add(position=segment.position, group=segment.group, region=area.id)
        message.ranges.add(offset_bytes=offset, size_bytes=segment.size)
        offset += segment.size


class LoadPipeline(_Pipeline[Segment]):
    def __init__(
        self,
        scope: Scope,
        mover: Mover[Segment],
        on_copied: Callable[[int], None] = lambda length: None,
    ) -> None:
        super().__init__(scope, mover)
        self._on_copied = on_copied
        self._fetching: deque[tuple[_Batch, Any, _calls.LoadCall]] = deque()

    def run(self, lease: int, shard: int, segments: Sequence[Segment]) -> LoadResult:
        self._cut_into_batches(segments)
        result = LoadResult(0)
        try:
            while self._todo or self._fetching or self._copying:
                while area := self._area_for_next(len(self._fetching)):
                    self._fetch(pb.LoadRequest(lease=lease, shard=shard), area)
                if self._fetching and len(self._copying) < self._mover.queue_depth:
                    part = self._scatter_oldest()
                    result = replace(part, timings=add_timings(result.timings, part.timings))
                else:
                    batch, area = self._end_copy()
                    self._mover.areas.give_back(area)
                    if result.complete:  # The batch's last position may go on in the next batch.
                        self._on_copied(batch.segments[-1].position)
        finally:
            self._stop_fetching()
        return result

    def _fetch(self, request: pb.LoadRequest, area: Any) -> None:
        batch = self._todo.popleft()
        try:
            _place(request.placements, batch, area)
            self._fetching.append((batch, area, _calls.LoadCall(self._scope, request)))
        except BaseException:
            self._mover.areas.give_back(area)
            raise

    def _scatter_oldest(self) -> LoadResult:
        batch, area, call = self._fetching[0]
        result = call.result()
        self._fetching.popleft()
        if not result.complete:
            self._stop_fetching()
            valid = [each for each in batch.segments if each.position < result.valid_length]
            batch = batch._replace(segments=valid)
        self._start_copy(batch, area)
        return result

    def _stop_fetching(self) -> None:
        def stop(call: _calls.LoadCall, area: Any) -> None:
            call.stop()
            self._mover.areas.give_back(area)

        self._todo.clear()
        while self._fetching:
            _, area, call = self._fetching.popleft()
            _background.defer(functools.partial(stop, call, area))


class PublishPipeline(_Pipeline[Segment]):
    def run(
        self, space: Namespace, whole: pb.PublishBegin, segments: Sequence[Segment], field: str
    ) -> PublishResult:
        """Stops at the first segment that is not stored, since no lookup could get past it.

        `whole` has the chain, the shard and the notes.
        """
        check_sources(self._scope.attachment, space, whole.chain, segments, field)
        check_notes(self._scope.attachment, whole.notes)
        self._cut_into_batches(segments)
        self._mover.await_start()  # Before it takes an area that other publishes could use.
        # Two calls at a time keep the daemon copying. In a small RAM tier, the second could take
        # the room of the first.
        ram = self._scope.attachment.attached.limits.max_segment_bytes
        most_calls = 2 if 8 * max(batch.size for batch in self._todo) <= ram else 1
        sending: deque[tuple[_Batch, _background.Running[PublishResult]]] = deque()
        outcomes: dict[int, Outcome] = {}
        total, rest = PublishResult(()), None
        while sending or (rest is None and (self._todo or self._copying)):
            may_send = rest is None and len(sending) < most_calls
            may_copy = rest is None and len(self._copying) < self._mover.queue_depth
            if may_copy and (area := self._area_for_next(len(sending))):
                self._start_copy(self._todo.popleft(), area)
            elif may_send and self._copying:
                batch, area = self._end_copy()
                alone = not (sending or self._todo or self._copying)
                positions = {segment.position for segment in batch.segments}
                notes = [note for note in whole.notes if note.position in positions]
                begin = pb.PublishBegin(chain=whole.chain, shard=whole.shard, notes=notes)
                sending.append((batch, self._send(begin, batch, area, here=alone)))
            else:
                batch, call = sending.popleft()
                part = call.result()
                if part.error:
                    raise part.error
                outcomes.update(zip(batch.indices, part.outcomes, strict=True))
                total = _add(total, part)
                rest = rest or min(GAPS.intersection(part.outcomes), default=None)
        rest = rest or Outcome.ABANDONED
        return replace(total, outcomes=tuple(outcomes.get(i, rest) for i in range(len(segments))))

    def _send(
        self, begin: pb.PublishBegin, batch: _Batch, area: Any, here: bool
    ) -> _background.Running[PublishResult]:
        """The area has a whole copy by now, and the call confirms nothing after a cancel."""
        call = _background.Running[PublishResult]()

        def send() -> None:
            try:
                _place(begin.placements, batch, area)
                result = _calls.publish(self._scope, begin)
            except CacheError as error:
                result = failed_publish(0, error)
            finally:
                self._mover.areas.give_back(area)
            call.set_result(result)

        send() if here else call.start(send)
        return call


def _add(first: PublishResult, second: PublishResult) -> PublishResult:
    dropped = first.dropped_segments + second.dropped_segments
    return PublishResult((), None, add_timings(first.timings, second.timings), dropped)


def check_sources(
    attachment: Attachment, space: Namespace, chain: pb.Chain, sources: Sequence[Staged], field: str
) -> None:
    """Before the first batch is sent, so that a bad call stores nothing."""
    most_bytes = attachment.attached.limits.max_segment_bytes
    keys, groups = len(chain.keys) // chain.key_bytes, len(space.spec.groups)
    for index, source in enumerate(sources):
        if source.size > most_bytes:
            problem = (
                f"the segment of {source.size} bytes is larger than the {most_bytes} that the RAM "
                "tier takes; use fewer tokens per segment or raise --ram"
            )
        elif not 0 <= source.position < keys:
            problem = f"position is {source.position}, but the chain has {keys} keys"
        elif not 0 <= source.group < groups:
            problem = f"group is {source.group}, but the namespace has {groups} groups"
        else:
            continue
        raise CacheError(Code.INVALID_ARGUMENT, f"{field}[{index}]: {problem}")


def check_notes(attachment: Attachment, notes: Sequence[pb.Note]) -> None:
    """As `check_sources`."""
    most_bytes = attachment.attached.limits.max_note_bytes
    for note in notes:
        if not 0 < len(note.data) <= most_bytes:
            raise CacheError(
                Code.INVALID_ARGUMENT,
                f"notes[{note.position}] has {len(note.data)} bytes; it needs 1 to {most_bytes}",
            )
