"""The daemon's answers. A length counts segments from the start of the prompt."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.errors import CacheError, detached
from kvtier.v1 import cache_pb2 as pb

Timings = Mapping[str, float]
"""The daemon's seconds by phase, summed over segments. A phase that did not happen is absent."""


class _Open(enum.IntEnum):
    """A newer daemon may send values that are not listed. They come as `UNKNOWN`."""

    @classmethod
    def _missing_(cls, value: object) -> _Open:
        return cls["UNKNOWN"]


class Tier(_Open):
    UNKNOWN = 0
    GPU = 1
    RAM = 2
    SSD = 3


class Decline(_Open):
    """Why a hit is shorter than what is stored."""

    UNKNOWN = -1
    NONE = 0
    SLOWER_THAN_PREFILL = 1
    QUEUE_TOO_LONG = 2


class MissReason(_Open):
    """Why the position after a hit could not be served; cache.proto explains each."""

    UNKNOWN = -1
    NONE = 0
    NEVER_SEEN = 1
    EVICTED = 2
    NOT_ADMITTED = 3
    INVALIDATED = 4
    INCOMPLETE = 5
    OTHER_NAMESPACE = 6
    UNAVAILABLE = 7


class Reset(_Open):
    """Why a watcher must forget the positions that it knows."""

    LOST = -2
    """The daemon has gone, or refuses the watch."""
    UNKNOWN = -1
    NONE = 0
    START = 1
    OVERFLOW = 2
    """The watcher read so slowly that changes were dropped."""
    MASS_CHANGE = 3
    """The namespace was cleared, or a disk left or entered service."""


class Shortfall(_Open):
    """Why a restore ended early."""

    UNKNOWN = -1
    NONE = 0
    DAMAGED = 1
    READ_ERROR = 2
    NO_ROOM = 3
    CANCELLED = 4
    DEVICE_ERROR = 5


class Outcome(_Open):
    """What became of one published segment."""

    UNKNOWN = 0
    STORED = 1
    DUPLICATE = 2
    BEING_PUBLISHED = 3
    NO_ROOM = 4
    ABANDONED = 5
    DECLINED = 6


GAPS = frozenset({Outcome.NO_ROOM, Outcome.ABANDONED, Outcome.DECLINED})
"""Outcomes that leave a segment missing, so that nothing after it could be reached."""


class TierRun(NamedTuple):
    """Consecutive positions whose slowest segment is in one tier."""

    tier: Tier
    positions: int


@dataclass(frozen=True)
class Hit:
    length: int
    """On a miss, the length that the engine already had."""
    tiers: tuple[TierRun, ...] = ()
    """Covers the positions that the hit adds."""
    error: CacheError | None = None
    """Why the daemon could not be asked. A plain miss has none."""
    timings: Timings = field(default_factory=dict)

    def positions_in(self, tier: Tier) -> int:
        return sum(run.positions for run in self.tiers if run.tier == tier)


class Miss(NamedTuple):
    """Why a lookup found no more. The reason is NONE if all is stored, or the lookup failed."""

    reason: MissReason = MissReason.NONE
    seconds_ago: float | None = None
    """When the position was evicted, not admitted or invalidated."""
    differing_fields: tuple[str, ...] = ()
    """How the other namespace differs, as in "key_dtype" or "extras.torch"."""


NO_MISS = Miss()


@dataclass(frozen=True)
class LoadResult:
    valid_length: int
    """The engine may use its cache up to here. After an error it is the length that it had."""
    shortfall: Shortfall = Shortfall.NONE
    error: CacheError | None = None
    timings: Timings = field(default_factory=dict)

    @property
    def complete(self) -> bool:
        """Everything that was asked for is in place."""
        return self.error is None and self.shortfall == Shortfall.NONE


@dataclass(frozen=True)
class PublishResult:
    outcomes: tuple[Outcome, ...]
    """One for each segment given. After an error all are abandoned, though some may be stored."""
    error: CacheError | None = None
    timings: Timings = field(default_factory=dict)
    dropped_segments: int = 0
    """How many segments, of any worker, have left RAM before their write to the SSD since this
    worker's previous result. They were reported as stored, and are misses now."""

    def count(self, outcome: Outcome) -> int:
        return self.outcomes.count(outcome)


def timings_of(message: pb.Timings) -> Timings:
    return {key.name.removesuffix("_seconds"): value for key, value in message.ListFields()}


def add_timings(first: Timings, second: Timings) -> Timings:
    return {phase: first.get(phase, 0) + second.get(phase, 0) for phase in {**first, **second}}


def hit_of(reply: pb.ProbeReply | pb.AcquireReply) -> Hit:
    tiers = tuple(TierRun(Tier(run.tier), run.positions) for run in reply.hit.tiers)
    return Hit(reply.hit.length, tiers, timings=timings_of(reply.timings))


def miss_of(message: pb.Miss) -> Miss:
    seconds_ago = message.seconds_ago if message.HasField("seconds_ago") else None
    return Miss(MissReason(message.reason), seconds_ago, tuple(message.differing_fields))


def load_result_of(message: pb.LoadResult) -> LoadResult:
    shortfall = Shortfall(message.shortfall)
    return LoadResult(message.valid_length, shortfall, timings=timings_of(message.timings))


def publish_result_of(message: pb.PublishResult) -> PublishResult:
    outcomes = tuple(map(Outcome, message.outcomes))
    return PublishResult(outcomes, None, timings_of(message.timings), message.dropped_segments)


def failed_load(have: int, error: CacheError) -> LoadResult:
    return LoadResult(have, error=detached(error))


def failed_publish(segments: int, error: CacheError) -> PublishResult:
    return PublishResult((Outcome.ABANDONED,) * segments, detached(error))
