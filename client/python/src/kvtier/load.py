"""Asynchronous loads into regions."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from kvtier._channel import Canceller
from kvtier._connection import Connection
from kvtier._cuda.events import Event
from kvtier._deadline import Deadline
from kvtier._session import Session
from kvtier._transfer import CudaStream, Running, add_placements, record_event, stream_handle
from kvtier.errors import CacheError, Code, no_result
from kvtier.leases import Lease, check_is_hit
from kvtier.regions import Placement, Region
from kvtier.results import LoadResult, Shortfall, failed_load, load_result_of
from kvtier.v1 import cache_pb2 as pb

# Only the daemon gives these codes, and only for a load that it never started.
_REFUSALS = (Code.INVALID_ARGUMENT, Code.OUT_OF_RANGE, Code.NOT_FOUND, Code.UNAUTHENTICATED)


class PendingLoad(Running[LoadResult]):
    """A load in progress. Its result comes by the deadline, and carries any fault as `error`.

    A result does not mean that the blocks are free: a daemon that stalled past the deadline can
    wake up and write into them. Give them back to the engine only once `blocks_free` is done.
    """

    def __init__(
        self,
        connection: Connection,
        lease: Lease,
        placements: Sequence[Placement],
        request: pb.LoadRequest,
        deadline: Deadline,
        stream: CudaStream | None = None,
        layers: int = 0,
    ) -> None:
        super().__init__()
        self.blocks_free: Future[None] = Running()
        """Done before any result that the daemon sent. After a timeout, a cancel or a lost
        connection, done once the daemon has acknowledged the cancel or its process has exited."""
        self.copied_length = self._have = lease.token.have
        """Every segment before this length is in place. Moves on early only with `progress`."""
        self._canceller = Canceller()
        self._progressed = threading.Condition()
        self._layers = pb.LayerProgress()
        self._layer_events: list[Event] = []
        self._lease: Lease | None = lease

        regions = add_placements(request.placements, placements)
        if not regions:
            self._finish(LoadResult(self._have, error=lease.error))
            return
        device, planes = regions[0].device, len(regions[0].layout.planes)
        if layers and (device is None or not 0 < layers <= planes):
            raise ValueError(f"layers is {layers}; it needs a device region with that many planes")
        try:
            check_is_hit(lease)
            self._after = record_event(regions, stream)
            if self._after and device:
                self._layer_events = [Event(device) for _ in range(layers)]
                request.after_event = self._after.ipc_handle
                request.layer_events.extend(event.ipc_handle for event in self._layer_events)
        except CacheError as error:
            self._finish(failed_load(self._have, error))
            return
        self._start(lambda: self._run(connection, regions, request, deadline))

    def cancel(self) -> bool:
        """Stops the load without blocking. Returns False, as a result still comes."""
        self._canceller.cancel()
        return False

    def await_layer(self, layer: int, stream: CudaStream | None = None) -> bool:
        """For a load with `layers`: True once that layer of every segment is in place.

        False if the load ends short. A later layer can still fail, so check the result too. With
        `stream`, it returns as soon as it has made that stream wait for the layer; CUDA does not
        promise to release the stream if the daemon dies first.
        """

        def reached() -> int:
            return self._layers.complete if stream is None else self._layers.recorded

        with self._progressed:
            self._progressed.wait_for(lambda: self.done() or layer < reached())
        if self.done():
            return self.result().complete
        if stream is None or layer < self._layers.complete:
            return True
        with contextlib.suppress(CacheError):
            self._layer_events[layer].hold_back(stream_handle(stream))
            return True
        return self.await_layer(layer)

    def _run(
        self,
        connection: Connection,
        regions: list[Region],
        request: pb.LoadRequest,
        deadline: Deadline,
    ) -> None:
        try:
            session = connection.current(deadline)
            for region in regions:
                session.register(region, deadline)
        except CacheError as error:
            self._finish(failed_load(self._have, error))
            return
        request.worker_token = session.token
        request.transfer_id = next(session.transfer_ids)
        try:
            result, free = self._exchange(session, request, deadline), True
        except CacheError as error:
            result, free = failed_load(self._have, error), error.code in _REFUSALS
        if result.shortfall == Shortfall.DEVICE_ERROR or not free:
            for event in self._layer_events:
                event.retire()
        self._finish(result, free)
        if not free:
            session.cancel_transfer(request.transfer_id)
            self.blocks_free.set_result(None)

    def _exchange(
        self, session: Session, request: pb.LoadRequest, deadline: Deadline
    ) -> LoadResult:
        with session.channel.stream("Load", request, pb.LoadReply, deadline) as replies:
            self._canceller.watch(replies.call)
            for reply in replies:
                if reply.HasField("result"):
                    return load_result_of(reply.result)
                if reply.HasField("copied_length"):
                    self.copied_length = reply.copied_length
                elif reply.HasField("layers"):
                    with self._progressed:
                        self._layers = reply.layers
                        self._progressed.notify_all()
        raise no_result()

    def _finish(self, result: LoadResult, free: bool = True) -> None:
        self._lease = None  # From here on, the caller's handle decides when the lease ends.
        if result.complete:
            self.copied_length = result.valid_length
        if free:
            self.blocks_free.set_result(None)
        self.set_result(result)
        with self._progressed:
            self._progressed.notify_all()
