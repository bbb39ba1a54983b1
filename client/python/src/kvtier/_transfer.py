"""What `load` and `publish` share: describing placements, and waiting for a GPU stream."""

import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from kvtier._cuda import flags
from kvtier._cuda.driver import Device
from kvtier._cuda.streams import Event
from kvtier._geometry import DeviceSegment
from kvtier._gpu_staging import GpuStaging
from kvtier._session import SessionScope
from kvtier.errors import CacheError, Code
from kvtier.regions import Placement, Region
from kvtier.routes import GpuPath
from kvtier.v1 import cache_pb2 as pb


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


CudaStream = int | TorchStream


def add_placements(messages: Any, placements: Sequence[Placement]) -> list[Region]:
    """Fills a request's repeated field, and returns the regions that it names."""
    regions = {}
    add = messages.add
    for position, region, blocks, ranges, group in placements:
        regions[region.memory.id] = region
        message = add(position=position, group=group, region=region.memory.id, blocks=blocks)
        for buffer, offset, size in ranges:
            message.ranges.append(pb.Range(buffer=buffer, offset_bytes=offset, size_bytes=size))
    return list(regions.values())


def stream_handle(stream: CudaStream) -> int:
    return stream if isinstance(stream, int) else stream.cuda_stream


class Fence:
    """The work so far on an engine's stream, which a transfer must come after.

    The path is not known until the transfer's thread has a session, so both ways to wait are set
    up on the caller's thread: the client waits for the event, and the daemon for the flag.
    """

    def __init__(self, device: Device, stream: int, *, with_flag: bool) -> None:
        self._flag = flags.raised_by(device, stream) if with_flag else None
        self.event = Event(device, stream)

    def pass_on(self, after: pb.Flag, scope: SessionScope) -> None:
        """Makes the daemon wait, by filling in a request's `after`. Without a flag, waits here."""
        # A daemon that predates flags sends no such size, and would ignore the flag.
        if self._flag and scope.session.attached.smallest_direct_piece_bytes:
            after.word, after.value = self._flag
        else:
            scope.wait_until(self.event.is_done)


def fence_for(regions: Sequence[Region], stream: CudaStream | None) -> Fence | None:
    """Marks the work that `stream` has had so far. Returns None for regions in host memory."""
    device = regions[0].memory.device
    if any(region.memory.device is not device for region in regions):
        message = "a call's regions must all be in host memory or all on one GPU"
        raise CacheError(Code.INVALID_ARGUMENT, message)
    if device is None:
        return None
    if stream is None and regions[0].memory.from_torch:
        stream = sys.modules["torch"].cuda.current_stream(device.ordinal)
    staged = any(route and route.path != GpuPath.DIRECT for route in (r.route for r in regions))
    with device.current():
        if not all(region.memory.is_still_mapped() for region in regions):
            raise CacheError(
                Code.FAILED_PRECONDITION,
                "the region's memory has been unmapped or replaced since it was registered; "
                "unregister it and register it again",
            )
        handle = 0 if stream is None else stream_handle(stream)
        has_flags = regions[0].memory.flags_memfd is not None
        return Fence(device, handle, with_flag=has_flags and not staged)


def register_all(scope: SessionScope, regions: Sequence[Region]) -> GpuStaging | None:
    """Returns the staging areas if any region needs them. The whole call is then staged."""
    stagings = [scope.session.register(region.memory, scope.deadline) for region in regions]
    return next(filter(None, stagings), None)


def staged_segments(
    messages: Iterable[pb.Placement], regions: Sequence[Region], copied: Future[None]
) -> list[DeviceSegment]:
    """Checks the placements, which the daemon never sees, and keeps their memory until `copied`."""
    geometries = {region.memory.id: region.memory.geometry for region in regions}
    for region in regions:
        region.memory.keep_until(copied)
    segments = []
    for index, message in enumerate(messages):
        try:
            segments.append(geometries[message.region].segment(message))
        except CacheError as error:
            raise CacheError(error.code, f"placements[{index}]: {error}") from None
    return segments
