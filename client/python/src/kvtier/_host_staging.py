"""Loads into private memory, through the session's staging areas."""

from collections.abc import Sequence

from kvtier._areas import HostArea
from kvtier._host_copies import HostCopies
from kvtier._pipelines import BATCH_BYTES, LoadPipeline, Mover
from kvtier._session import SessionScope
from kvtier.leases import Lease
from kvtier.results import LoadResult, Tier
from kvtier.segments import Payload


def is_in_ram(lease: Lease) -> bool:
    return lease.hit.positions_in(Tier.RAM) == lease.length - lease.token.have


def through_staging(
    scope: SessionScope, lease: Lease, targets: Sequence[Payload], shard: int
) -> LoadResult:
    """Raises CacheError. It never touches the targets after returning."""
    pipeline = LoadPipeline(scope, Mover(scope.session.host_areas, BATCH_BYTES, _scatter))
    try:
        return pipeline.run(lease.token.id, shard, targets)
    finally:
        pipeline.drain()


def _scatter(area: HostArea, targets: Sequence[Payload]) -> None:
    with HostCopies() as copies:
        for target, slot in zip(targets, area.slots(targets), strict=True):
            target.fill([slot], copies)
