"""Asynchronous publishes from regions."""

from __future__ import annotations

from collections.abc import Sequence

from kvtier import _calls
from kvtier._background import Running
from kvtier._channel import Canceller
from kvtier._connection import Connection
from kvtier._deadline import Deadline
from kvtier._pipelines import PublishPipeline
from kvtier._session import SessionScope
from kvtier._transfer import (
    CudaStream,
    Fence,
    add_placements,
    fence_for,
    register_all,
    staged_segments,
)
from kvtier.errors import CacheError
from kvtier.namespace import Namespace
from kvtier.regions import Placement, Region
from kvtier.results import PublishResult, failed_publish
from kvtier.v1 import cache_pb2 as pb


class PendingPublish(Running[PublishResult]):
    """A publish in progress. Its result comes by the deadline, and carries any fault as `error`.

    The source must stay untouched until there is a result, `abandon` has returned, or the `with`
    block has ended. Whatever the daemon reads after that is never stored. Dropping the future does
    not abandon it.
    """

    def __init__(
        self,
        connection: Connection,
        space: Namespace,
        chain: pb.Chain,
        placements: Sequence[Placement],
        shard: int,
        deadline: Deadline,
        stream: CudaStream | None = None,
        notes: Sequence[pb.Note] = (),
    ) -> None:
        super().__init__()
        self._abandoner = Canceller()
        begin = pb.PublishBegin(chain=chain, shard=shard)
        regions = add_placements(begin.placements, placements)
        if not regions:
            self.set_result(PublishResult(()))
            return
        try:
            fence = fence_for(regions, stream)
        except CacheError as error:
            self.set_result(failed_publish(len(placements), error))
            return
        self.start(lambda: self._run(connection, space, regions, begin, notes, deadline, fence))

    def __enter__(self) -> PendingPublish:
        return self

    def __exit__(self, *_: object) -> None:
        self.abandon()

    def abandon(self) -> None:
        """Gives the source back at once, without blocking."""
        self._abandoner.cancel()

    def cancel(self) -> bool:
        """Abandons it. Returns False, as a result still comes."""
        self.abandon()
        return False

    def _run(
        self,
        connection: Connection,
        space: Namespace,
        regions: list[Region],
        begin: pb.PublishBegin,
        notes: Sequence[pb.Note],
        deadline: Deadline,
        fence: Fence | None,
    ) -> None:
        pipeline, gathered = None, Running[None]()
        try:
            scope = SessionScope(connection.current(deadline), deadline, self._abandoner)
            scope.session.namespaces.open(space, deadline, begin.chain)
            begin.notes.extend(_calls.kept_notes(scope.session, notes))
            staging = register_all(scope, regions)
            if staging and fence:
                segments = staged_segments(begin.placements, regions, gathered)
                pipeline = PublishPipeline(scope, staging.gather(scope, fence.event))
                with staging.device.current():
                    result = pipeline.run(space, begin, segments, "placements")
            else:
                if fence:
                    fence.pass_on(begin.after, scope)
                result = _calls.publish(scope, begin)
        except CacheError as error:
            result = failed_publish(len(begin.placements), error)
        if pipeline and pipeline.is_copying:
            self.set_result(result)
            pipeline.drain()
            gathered.set_result(None)
        else:
            gathered.set_result(None)
            self.set_result(result)
