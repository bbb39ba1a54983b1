"""Asynchronous loads into regions."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

from kvtier._background import Running
from kvtier._calls import LoadCall
from kvtier._channel import Canceller
from kvtier._connection import Connection
from kvtier._deadline import Deadline
from kvtier._gpu_staging import GpuStaging
from kvtier._pipelines import LoadPipeline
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
from kvtier.leases import Lease, check_is_hit
from kvtier.regions import Placement, Region
from kvtier.results import LoadResult, failed_load
from kvtier.v1 import cache_pb2 as pb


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
        connection, done once the daemon has acknowledged the cancel or its process has exited.
        For a staged load, done once the client's own copies have ended."""
        self.copied_length = self._have = lease.token.have
        """Every segment before this length is in place. Moves on early only with `progress`."""
        self._canceller = Canceller()
        self._progressed = threading.Condition()
        self._complete_layers = 0
        self._await_free: Callable[[], None] | None = None
        self._lease: Lease | None = lease

        regions = add_placements(request.placements, placements)
        if not regions:
            self._finish(LoadResult(self._have, error=lease.error))
            return
        device, planes = regions[0].memory.device, len(regions[0].layout.planes)
        if layers and (device is None or not 0 < layers <= planes or planes % layers):
            raise ValueError(
                f"layers is {layers}; it needs a device region whose planes split evenly into "
                "that many layers"
            )
        try:
            check_is_hit(lease)
            fence = fence_for(regions, stream)
        except CacheError as error:
            self._finish(failed_load(self._have, error))
            return
        request.layers = layers
        self.start(lambda: self._run(connection, regions, request, deadline, fence))

    def cancel(self) -> bool:
        """Stops the load without blocking. Returns False, as a result still comes."""
        self._canceller.cancel()
        return False

    def await_layer(self, layer: int, stream: CudaStream | None = None) -> bool:
        """For a load with `layers`: True once that layer of every segment is in place.

        False if the load ends short. A later layer can still fail, so check the result too. A
        staged load reports no layers, so there it returns when the load ends.

        It waits on the host, so work that is then queued on `stream`, or any other, sees the layer.
        A stream that waited for Python would hang once a thread blocked on it with the GIL held.
        """
        with self._progressed:
            self._progressed.wait_for(lambda: self.done() or layer < self._complete_layers)
        return self.result().complete if self.done() else True

    def _run(
        self,
        connection: Connection,
        regions: list[Region],
        request: pb.LoadRequest,
        deadline: Deadline,
        fence: Fence | None,
    ) -> None:
        try:
            scope = SessionScope(connection.current(deadline), deadline, self._canceller)
            staging = register_all(scope, regions)
            if staging and fence:
                result = self._load_staged(scope, regions, request, staging, fence)
            else:
                result = self._load_directly(scope, request, fence)
        except CacheError as error:
            result = failed_load(self._have, error)
        self._finish(result)

    def _load_directly(
        self, scope: SessionScope, request: pb.LoadRequest, fence: Fence | None
    ) -> LoadResult:
        if fence:
            fence.pass_on(request.after, scope)
        call = LoadCall(scope, request)
        try:
            return call.result(self._note_progress)
        finally:
            self._await_free = None if call.has_ended else call.stop

    def _load_staged(
        self,
        scope: SessionScope,
        regions: list[Region],
        request: pb.LoadRequest,
        staging: GpuStaging,
        fence: Fence,
    ) -> LoadResult:
        def note_copied(length: int) -> None:
            if request.progress:
                self.copied_length = length

        segments = staged_segments(request.placements, regions, self.blocks_free)
        pipeline = LoadPipeline(scope, staging.scatter(scope, fence.event), note_copied)
        try:
            with staging.device.current():
                return pipeline.run(request.lease, request.shard, segments)
        finally:
            self._await_free = pipeline.drain if pipeline.is_copying else None

    def _note_progress(self, reply: pb.LoadReply) -> None:
        if reply.HasField("copied_length"):
            self.copied_length = reply.copied_length
        elif reply.HasField("layers"):
            with self._progressed:
                self._complete_layers = reply.layers.complete
                self._progressed.notify_all()

    def _finish(self, result: LoadResult) -> None:
        self._lease = None  # From here on, the caller's handle decides when the lease ends.
        await_free, self._await_free = self._await_free, None
        if result.complete:
            self.copied_length = result.valid_length
        if not await_free:
            self.blocks_free.set_result(None)
        self.set_result(result)
        with self._progressed:
            self._progressed.notify_all()
        if await_free:
            await_free()
            self.blocks_free.set_result(None)
