"""Asynchronous publishes from regions."""

from __future__ import annotations

import queue
from collections.abc import Sequence
from typing import Any

from kvtier._channel import Canceller
from kvtier._connection import Connection
from kvtier._deadline import Deadline
from kvtier._session import Session
from kvtier._transfer import CudaStream, Running, add_placements, record_event
from kvtier.errors import CacheError, no_result
from kvtier.namespace import Namespace
from kvtier.regions import Placement, Region
from kvtier.results import PublishResult, failed_publish, publish_result_of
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
    ) -> None:
        super().__init__()
        self._abandoner = Canceller()
        request = pb.PublishRequest(begin=pb.PublishBegin(chain=chain, shard=shard))
        regions = add_placements(request.begin.placements, placements)
        if not regions:
            self.set_result(PublishResult(()))
            return
        try:
            self._after = record_event(regions, stream)
        except CacheError as error:
            self.set_result(failed_publish(len(placements), error))
            return
        if self._after:
            request.begin.after_event = self._after.ipc_handle
        self._start(lambda: self._run(connection, space, regions, request, deadline))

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
        request: pb.PublishRequest,
        deadline: Deadline,
    ) -> None:
        try:
            session = connection.current(deadline)
            session.open(space, deadline, request.begin.chain)
            for region in regions:
                session.register(region, deadline)
            request.begin.worker_token = session.token
            result = self._exchange(session, request, deadline)
        except CacheError as error:
            result = failed_publish(len(request.begin.placements), error)
        self.set_result(result)

    def _exchange(
        self, session: Session, begin: pb.PublishRequest, deadline: Deadline
    ) -> PublishResult:
        outbox: queue.SimpleQueue[pb.PublishRequest | None] = queue.SimpleQueue()
        outbox.put(begin)
        requests: Any = iter(outbox.get, None)
        try:
            with session.channel.stream("Publish", requests, pb.PublishReply, deadline) as replies:
                self._abandoner.watch(replies.call)
                for reply in replies:
                    if reply.HasField("result"):
                        return publish_result_of(reply.result)
                    # The copy ended before `staged` was sent, so if the source is held now, it was
                    # held throughout.
                    if reply.HasField("staged") and not self._abandoner.cancelled:
                        outbox.put(pb.PublishRequest(confirm=pb.PublishConfirm()))
        finally:
            outbox.put(None)
        raise no_result()
