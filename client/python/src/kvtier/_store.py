"""Synchronous publishes from private memory. All raise CacheError."""

from collections.abc import Iterator, Sequence

import numpy as np

from kvtier._arrays import Bytes
from kvtier._deadline import Deadline
from kvtier._host_copies import HostCopies
from kvtier._session import Session
from kvtier._staging import Staging
from kvtier.errors import CacheError, Code, no_result
from kvtier.namespace import Namespace
from kvtier.publish import PendingPublish
from kvtier.results import GAPS, Outcome, PublishResult, Timings, add_timings, publish_result_of
from kvtier.segments import Payload
from kvtier.v1 import cache_pb2 as pb

_INLINE_CHUNK_BYTES = 1 << 20


def store(
    staging: Staging,
    space: Namespace,
    chain: pb.Chain,
    sources: Sequence[Payload],
    shard: int,
    deadline: Deadline,
) -> PublishResult:
    connection = staging.connection
    _check(connection.current(deadline), space, chain, sources)
    outcomes: dict[Payload, Outcome] = {}
    timings: Timings = {}
    rest = Outcome.ABANDONED
    for batch in staging.batches(sources):
        with HostCopies() as copies:
            for source, slot in zip(batch.payloads, batch.slots, strict=True):
                source.copy_to(slot, copies)
        with PendingPublish(connection, space, chain, batch.placements, shard, deadline) as publish:
            part = publish.result()
        staging.give_back(batch.area)
        if part.error:
            raise part.error
        timings = add_timings(timings, part.timings)
        outcomes.update(zip(batch.payloads, part.outcomes, strict=True))
        if gaps := GAPS.intersection(part.outcomes):
            rest = min(gaps)
            break
    return PublishResult(tuple(outcomes.get(source, rest) for source in sources), timings=timings)


def write(
    staging: Staging,
    space: Namespace,
    chain: pb.Chain,
    sources: Sequence[Payload],
    shard: int,
    deadline: Deadline,
) -> PublishResult:
    session = staging.connection.current(deadline)
    _check(session, space, chain, sources)
    session.open(space, deadline, chain)
    ordered = sorted(sources, key=lambda source: source.position)
    begin = pb.WriteBegin(worker_token=session.token, chain=chain, shard=shard)
    # Copied here, because gRPC's sending thread can outlast this call.
    flats = [np.empty(source.size, np.uint8) for source in ordered]
    with HostCopies() as copies:
        for source, flat in zip(ordered, flats, strict=True):
            begin.segments.add(position=source.position, group=source.group, size_bytes=source.size)
            source.copy_to(flat, copies)
    requests = _write_requests(begin, flats)
    with session.channel.stream("Write", requests, pb.PublishResult, deadline) as replies:
        results = [publish_result_of(reply) for reply in replies]
    if not results or len(results[0].outcomes) != len(ordered):
        raise no_result()
    outcomes = dict(zip(ordered, results[0].outcomes, strict=True))
    return PublishResult(tuple(outcomes[source] for source in sources), timings=results[0].timings)


def _write_requests(begin: pb.WriteBegin, flats: list[Bytes]) -> Iterator[pb.WriteRequest]:
    yield pb.WriteRequest(begin=begin)
    for flat in flats:
        for start in range(0, len(flat), _INLINE_CHUNK_BYTES):
            yield pb.WriteRequest(data=flat[start : start + _INLINE_CHUNK_BYTES].tobytes())


def _check(session: Session, space: Namespace, chain: pb.Chain, sources: Sequence[Payload]) -> None:
    """Before the first batch is sent, so that a bad call stores nothing."""
    most_bytes = session.attached.limits.max_segment_bytes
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
        raise CacheError(Code.INVALID_ARGUMENT, f"sources[{index}]: {problem}")
