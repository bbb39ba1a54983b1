"""What loads and publishes have in common."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol, TypeVar

from kvtier import _background
from kvtier._cuda.events import Event
from kvtier.errors import CacheError, Code
from kvtier.regions import Placement, Region
from kvtier.v1 import cache_pb2 as pb

Result = TypeVar("Result")


class TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


CudaStream = int | TorchStream


class Running(Future[Result]):
    """A future that is running from the start, so that it always gets a result."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:  # A bug must not leave the caller waiting for good.
                if not self.done():
                    self.set_exception(error)
                raise

        _background.spawn(run)


def add_placements(messages: Any, placements: Sequence[Placement]) -> list[Region]:
    """Fills a request's repeated field, and returns the regions that it names."""
    regions = {}
    add = messages.add
    for position, region, blocks, ranges, group in placements:
        regions[region.id] = region
        message = add(position=position, group=group, region=region.id, blocks=blocks)
        for buffer, offset, size in ranges:
            message.ranges.append(pb.Range(buffer=buffer, offset_bytes=offset, size_bytes=size))
    return list(regions.values())


def stream_handle(stream: CudaStream) -> int:
    return stream if isinstance(stream, int) else stream.cuda_stream


def record_event(regions: Sequence[Region], stream: CudaStream | None) -> Event | None:
    """For device regions: an event after the stream's work so far, which the daemon waits for."""
    device = regions[0].device
    if device is None:
        return None
    if stream is None and regions[0].from_torch:
        stream = sys.modules["torch"].cuda.current_stream(device.ordinal)
    with device.current():
        if not all(region.is_still_mapped() for region in regions):
            raise CacheError(
                Code.FAILED_PRECONDITION,
                "the region's memory has been unmapped or replaced since it was registered; "
                "unregister it and register it again",
            )
    event = Event(device)
    event.record(0 if stream is None else stream_handle(stream))
    return event
