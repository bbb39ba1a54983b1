"""Synchronous publishes from private memory. All raise CacheError."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kvtier._areas import HostArea
from kvtier._arrays import Bytes
from kvtier._calls import kept_notes, published
from kvtier._host_copies import HostCopies
from kvtier._pipelines import BATCH_BYTES, Mover, PublishPipeline, check_sources
from kvtier._session import SessionScope
from kvtier.errors import no_result
from kvtier.namespace import Namespace
from kvtier.results import PublishResult
from kvtier.segments import Payload
from kvtier.v1 import cache_pb2 as pb

_INLINE_CHUNK_BYTES = 1 << 20


def store(
    scope: SessionScope,
    space: Namespace,
    chain: pb.Chain,
    sources: Sequence[Payload],
    shard: int,
    notes: Sequence[pb.Note],
) -> PublishResult:
    scope.session.namespaces.open(space, scope.deadline, chain)
    pipeline = PublishPipeline(scope, Mover(scope.session.host_areas, BATCH_BYTES, _gather))
    whole = pb.PublishBegin(chain=chain, shard=shard, notes=kept_notes(scope.session, notes))
    try:
        return pipeline.run(space, whole, sources, "sources")
    finally:
        pipeline.drain()


def _gather(area: HostArea, sources: Sequence[Payload]) -> None:
    with HostCopies() as copies:
        for source, slot in zip(sources, area.slots(sources), strict=True):
            source.copy_to(slot, copies)


def write(
    scope: SessionScope,
    space: Namespace,
    chain: pb.Chain,
    sources: Sequence[Payload],
    shard: int,
    notes: Sequence[pb.Note],
) -> PublishResult:
    session, deadline = scope.session, scope.deadline
    check_sources(session, space, chain, sources, "sources")
    session.namespaces.open(space, deadline, chain)
    ordered = sorted(sources, key=lambda source: source.position)
    notes = kept_notes(session, notes)
    begin = pb.WriteBegin(worker_token=session.token, chain=chain, shard=shard, notes=notes)
    # Copied here, because gRPC's sending thread can outlast this call.
    flats = [np.empty(source.size, np.uint8) for source in ordered]
    with HostCopies() as copies:
        for source, flat in zip(ordered, flats, strict=True):
            begin.segments.add(position=source.position, group=source.group, size_bytes=source.size)
            source.copy_to(flat, copies)
    requests = _write_requests(begin, flats)
    with session.channel.stream("Write", requests, pb.PublishResult, deadline) as replies:
        results = [published(reply) for reply in replies]
    if not results or len(results[0].outcomes) != len(ordered):
        raise no_result()
    outcomes = dict(zip(ordered, results[0].outcomes, strict=True))
    return replace(results[0], outcomes=tuple(outcomes[source] for source in sources))


def _write_requests(begin: pb.WriteBegin, flats: list[Bytes]) -> Iterator[pb.WriteRequest]:
    yield pb.WriteRequest(begin=begin)
    for flat in flats:
        for start in range(0, len(flat), _INLINE_CHUNK_BYTES):
            yield pb.WriteRequest(data=flat[start : start + _INLINE_CHUNK_BYTES].tobytes())
