"""One Load or Publish call. All raise CacheError."""

import queue
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kvtier._attachment import Attachment
from kvtier._scope import Scope
from kvtier._warnings import warn_rarely
from kvtier.errors import CacheError, Code, no_result
from kvtier.results import LoadResult, PublishResult, load_result_of, publish_result_of
from kvtier.v1 import cache_pb2 as pb

# Only the daemon gives these codes, and only for a load that it never started.
_REFUSALS = (
    Code.INVALID_ARGUMENT,
    Code.OUT_OF_RANGE,
    Code.NOT_FOUND,
    Code.UNAUTHENTICATED,
    Code.PERMISSION_DENIED,
)


class LoadCall:
    """Starts at once and needs no thread, so that one thread can have several under way."""

    def __init__(self, scope: Scope, request: pb.LoadRequest) -> None:
        self._attachment = attachment = scope.attachment
        request.worker_token = attachment.token
        request.transfer_id = self._id = next(attachment.transfer_ids)
        self._replies = attachment.channel.stream("Load", request, pb.LoadReply, scope.deadline)
        scope.canceller.watch(self._replies.call)
        self.has_ended = False
        """The daemon is known to write no more."""

    def result(self, on_progress: Callable[[pb.LoadReply], None] | None = None) -> LoadResult:
        try:
            with self._replies as replies:
                for reply in replies:
                    if reply.HasField("result"):
                        self.has_ended = True
                        return load_result_of(reply.result)
                    if on_progress:
                        on_progress(reply)
        except CacheError as error:
            self.has_ended = error.code in _REFUSALS
            raise
        raise no_result()

    def stop(self) -> None:
        """Returns once the daemon writes no more, however long that takes."""
        if not self.has_ended:
            self._replies.call.cancel()
            self._attachment.cancel_transfer(self._id)


def notes_of(notes: Mapping[int, bytes] | None) -> list[pb.Note]:
    return [pb.Note(position=position, data=data) for position, data in (notes or {}).items()]


def kept_notes(attachment: Attachment, notes: Sequence[pb.Note]) -> Sequence[pb.Note]:
    """A note usually holds a prompt's tokens, so it goes to no daemon that would not keep it."""
    return notes if attachment.attached.limits.max_note_bytes else ()


def publish(scope: Scope, begin: pb.PublishBegin) -> PublishResult:
    """The source is free once this has returned or raised, or the scope has been cancelled."""
    begin.worker_token = scope.attachment.token
    outbox: queue.SimpleQueue[pb.PublishRequest | None] = queue.SimpleQueue()
    outbox.put(pb.PublishRequest(begin=begin))
    requests: Any = iter(outbox.get, None)
    channel = scope.attachment.channel
    try:
        with channel.stream("Publish", requests, pb.PublishReply, scope.deadline) as replies:
            scope.canceller.watch(replies.call)
            for reply in replies:
                if reply.HasField("result"):
                    return published(reply.result)
                # The copy ended before `staged` was sent, so if the source is held now, it was
                # held throughout.
                if reply.HasField("staged") and not scope.canceller.cancelled:
                    outbox.put(pb.PublishRequest(confirm=pb.PublishConfirm()))
    finally:
        outbox.put(None)
    raise no_result()


def published(message: pb.PublishResult) -> PublishResult:
    if message.dropped_segments:
        warn_rarely(
            "kvtier dropped %d stored segments from RAM before they reached the SSD; publish more "
            "slowly, raise the timeout of publishes, or give the daemon more --ram",
            message.dropped_segments,
        )
    return publish_result_of(message)
