"""The staged and host paths: the client itself copies between an engine's blocks and an area."""

import functools
import logging
from collections.abc import Sequence

import numpy as np

from kvtier._areas import Area, AreaPool, HostArea
from kvtier._attachment import Attachment
from kvtier._cuda import kernel
from kvtier._cuda.driver import Device
from kvtier._cuda.memory import DeviceBuffer
from kvtier._cuda.pinned import Pin
from kvtier._cuda.streams import Event, Stream
from kvtier._cuda.vmm import DrainedMemory
from kvtier._deadline import Deadline
from kvtier._geometry import DeviceSegment, pieces_of
from kvtier._pipelines import BATCH_BYTES, DEPTH, Mover
from kvtier._scope import Scope
from kvtier._warnings import warn_rarely
from kvtier.errors import CacheError, Code
from kvtier.routes import GpuPath, Route
from kvtier.v1 import cache_pb2 as pb

_SMALLEST_DMA_PIECE = 32 << 10  # The kernel moves smaller pieces faster, even across the bus.
_UNCUT = 1 << 30
_MOST_REASON_BYTES = 1024
_PIN_RETRY_SECONDS = 10

_log = logging.getLogger("kvtier")


class _GpuArea:
    """An area as the GPU sees it, and the list of pieces of the copy that uses it."""

    def __init__(self, device: Device, area: Area, memory: DrainedMemory | None = None) -> None:
        self.id, self.start, self.size = area.id, area.start, area.size
        self.is_on_gpu = memory is not None
        self.pieces = kernel.PieceList(device)
        self._device = device
        self._area = area
        self._memory = memory
        self._address = memory.address if memory else 0
        self._next_pin = Deadline(0)
        self.address()

    def address(self) -> tuple[int, bool]:
        """Also whether a kernel can reach it. Host memory that is not pinned allows only DMA."""
        if self._address or not isinstance(self._area, HostArea):
            return self._address, True
        if not self._next_pin.left:
            try:
                self._pin = Pin(self._device, self._area.memory)
                self._address = self._pin.address_on(self._device)
                return self._address, True
            except CacheError as error:
                self._next_pin = Deadline(_PIN_RETRY_SECONDS)
                warn_rarely("kvtier copies slowly until it can pin a staging area: %s", error)
        return self._area.memory.address, False


class GpuStaging:
    """One attachment's areas for one GPU, which all transfers share. Thread-safe.

    The first area is made at once, so that the path is known and shows in status.
    """

    def __init__(
        self, attachment: Attachment, device: Device, reason: str, deadline: Deadline
    ) -> None:
        self.device = device
        self._attachment = attachment
        self._reason = reason
        self._why_host = ""
        self._kernel = kernel.load(device)
        self._load_areas = AreaPool(self._create_area, DEPTH, DEPTH)
        self._publish_areas = AreaPool(self._create_area, DEPTH, DEPTH)
        self._load_areas.give_back(self._load_areas.take(BATCH_BYTES, Scope(attachment, deadline)))
        path, why = self.route(reason)
        _log.info("%s takes the %s path: %s", device.uuid, path.value, why)

    def route(self, reason: str) -> Route:
        if not self._why_host:
            return Route(GpuPath.STAGED, reason)
        if self._why_host == reason:
            return Route(GpuPath.HOST, reason)
        return Route(GpuPath.HOST, f"{reason}; no staging area on the GPU: {self._why_host}")

    def scatter(self, scope: Scope, after: Event) -> Mover[DeviceSegment]:
        return self._mover(scope, after, to_blocks=True)

    def gather(self, scope: Scope, after: Event) -> Mover[DeviceSegment]:
        return self._mover(scope, after, to_blocks=False)

    def close(self) -> None:
        self._load_areas.close()
        self._publish_areas.close()

    def _mover(self, scope: Scope, after: Event, to_blocks: bool) -> Mover[DeviceSegment]:
        stream = _stream(self.device, to_blocks)

        def copy(area: _GpuArea, segments: Sequence[DeviceSegment]) -> Event:
            self._queue_copy(area, segments, stream, to_blocks)
            return Event(self.device, stream.handle)

        return Mover(
            self._load_areas if to_blocks else self._publish_areas,
            BATCH_BYTES,
            copy,
            # Across the bus, the next copy must be queued before the last one ends.
            queue_depth=2 if self._why_host else 1,
            # On the host, since a wait in the shared stream would hold up other transfers, and
            # could not be taken back at the deadline.
            await_start=functools.cache(lambda: scope.wait_until(after.is_done)),
            synchronize=stream.synchronize,
        )

    def _queue_copy(
        self, area: _GpuArea, segments: Sequence[DeviceSegment], stream: Stream, to_blocks: bool
    ) -> None:
        base, is_mapped = area.address()
        mean_piece = sum(each.size for each in segments) // sum(each.runs for each in segments)
        suits_kernel = area.is_on_gpu or (is_mapped and mean_piece < _SMALLEST_DMA_PIECE)
        copier = self._kernel if suits_kernel else None
        in_blocks, sizes = pieces_of(segments, kernel.LARGEST_PIECE if copier else _UNCUT)
        in_area = np.cumsum(sizes) - sizes + (base + area.start)
        to, source = (in_blocks, in_area) if to_blocks else (in_area, in_blocks)
        if copier:
            copier.launch(stream, area.pieces.fill(to, source, sizes), len(sizes))
        elif is_mapped:
            stream.copy_batch(to, source, sizes)
        else:
            stream.copy_each(to, source, sizes)

    def _create_area(self, size: int, deadline: Deadline) -> _GpuArea:
        size = max(size, BATCH_BYTES)
        if not self._why_host:
            try:
                memory = DrainedMemory(size, self.device.ordinal)
                describe = DeviceBuffer(memory, memory.address, size).describe
                area = Area(self._attachment, size, describe, deadline, self._mark())
                return _GpuArea(self.device, area, memory)
            except CacheError as error:
                if error.code != Code.FAILED_PRECONDITION:
                    raise
                self._why_host = error.message
        return _GpuArea(self.device, HostArea(self._attachment, size, deadline, self._mark()))

    def _mark(self) -> pb.Staging:
        reason = self.route(self._reason).reason.encode()[:_MOST_REASON_BYTES]
        return pb.Staging(device=self.device.uuid, reason=reason.decode(errors="ignore"))


@functools.cache
def _stream(device: Device, to_blocks: bool) -> Stream:
    """One for each direction, so that loads do not queue behind publishes."""
    return Stream(device)
