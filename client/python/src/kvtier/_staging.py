"""Regions that stand between the daemon and memory that it must not touch."""

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvtier._arrays import Bytes
from kvtier._connection import Connection
from kvtier.errors import CacheError, Code
from kvtier.layout import Layout, Range
from kvtier.memory import SharedMemory
from kvtier.regions import Placement, Region, region_of_buffers
from kvtier.segments import Payload

BATCH_BYTES = 32 << 20
"""Segments go through staging in batches of this size, or alone if they are larger."""
_MOST_IDLE_AREAS = 4


class Area(NamedTuple):
    bytes: Bytes
    region: Region


class Batch(NamedTuple):
    """Some segments, laid out back to back in an area. The three lists are in step."""

    area: Area
    payloads: list[Payload]
    placements: list[Placement]
    slots: list[Bytes]


class Staging:
    """An area that the daemon may still write into is simply never given back. Thread-safe."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lock = threading.Lock()
        self._idle: list[Area] = []

    def batches(self, payloads: Sequence[Payload]) -> Iterator[Batch]:
        """In order of position."""
        members: list[Payload] = []
        size = 0
        for payload in sorted(payloads, key=lambda payload: payload.position):
            if members and size + payload.size > BATCH_BYTES:
                yield _lay_out(self._take(size), members)
                members, size = [], 0
            members.append(payload)
            size += payload.size
        yield _lay_out(self._take(size), members)

    def give_back(self, area: Area) -> None:
        with self._lock:
            by_size = sorted([*self._idle, area], key=lambda area: len(area.bytes))
            self._idle = by_size[-_MOST_IDLE_AREAS:]

    def clear(self) -> None:
        self._idle = []

    def _take(self, size: int) -> Area:
        with self._lock:
            for index, area in enumerate(self._idle):
                if len(area.bytes) >= size:
                    return self._idle.pop(index)
        try:
            # Rounded up, so that slowly growing requests do not each need a new area.
            memory = SharedMemory(size if size > BATCH_BYTES else 1 << (size - 1).bit_length())
            return Area(memory.bytes, region_of_buffers(self.connection, [memory], Layout()))
        except OSError as error:
            message = f"cannot allocate {size} bytes for staging: {error}"
            raise CacheError(Code.RESOURCE_EXHAUSTED, message) from None


def _lay_out(area: Area, payloads: list[Payload]) -> Batch:
    batch = Batch(area, payloads, [], [])
    offset = 0
    for payload in payloads:
        ranges = [Range(0, offset, payload.size)]
        batch.placements.append(Placement(payload.position, area.region, (), ranges, payload.group))
        batch.slots.append(area.bytes[offset : offset + payload.size])
        offset += payload.size
    return batch
