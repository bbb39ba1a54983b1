"""Turns places in a device region into lists of contiguous copies, for staged transfers.

The daemon never sees a staged region, so its bounds are checked here, by the daemon's rules. A copy
outside them would break the engine's CUDA context for good. The layout of a host region is checked
here too, so that a bad one is refused even while no daemon runs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvtier._cuda.memory import SparseMemory
from kvtier.errors import CacheError, Code
from kvtier.layout import MAX_REPEATS, Layout, Plane, Stride
from kvtier.v1 import cache_pb2 as pb

Numbers = npt.NDArray[np.int64]

_MOST_PLANES = 4096
_LARGEST_SEGMENT = 1 << 30
_MOST_RUNS = 1 << 22  # In one segment, whose list then takes 96 MiB.
_MOST_PATTERNS = 8


class DeviceSegment(NamedTuple):
    """A checked placement."""

    position: int
    group: int
    size: int
    geometry: Geometry
    blocks: list[int]
    ranges: list[tuple[int, int]]
    """Addresses and sizes."""
    runs: int
    """How many contiguous parts it has."""


class _Pattern(NamedTuple):
    """The pieces of any segment of some number of blocks.

    Piece i is `sizes[i]` bytes at `starts[i] + strides[i] * blocks[which[i]]`.
    """

    starts: Numbers
    strides: Numbers
    which: Numbers
    sizes: Numbers


class Geometry:
    """Raises CacheError for a layout that does not fit `spans`, its buffers' addresses and sizes.

    `sparse` is for device memory of which only a part is mapped.
    """

    def __init__(
        self, layout: Layout, spans: Sequence[tuple[int, int]], sparse: SparseMemory | None
    ) -> None:
        self._spans = spans
        self._block_count = layout.block_count
        if len(layout.planes) > _MOST_PLANES or bool(layout.planes) != bool(layout.block_count):
            raise _invalid(
                f"the layout has {len(layout.planes)} planes and {layout.block_count} blocks; give "
                f"both or neither, and at most {_MOST_PLANES} planes"
            )
        self._planes = [self._checked(plane, index) for index, plane in enumerate(layout.planes)]
        self._runs_per_block = sum(map(_count_runs, self._planes))
        self._block_bytes = sum(plane.run * _count_runs(plane) for plane in self._planes)
        self._patterns: dict[tuple[int, int], _Pattern] = {}
        self._sparse = sparse

    @property
    def mean_piece(self) -> int:
        if self._planes:
            return self._block_bytes // self._runs_per_block
        return sum(size for _, size in self._spans) // len(self._spans)

    def segment(self, place: pb.Placement) -> DeviceSegment:
        blocks, parts = place.blocks[:], place.ranges[:]  # Far faster than iterating.
        if blocks and parts:
            raise _invalid("both blocks and ranges are given; use one of them")
        if blocks and max(blocks) >= self._block_count:
            message = f"block {max(blocks)} is outside the region's {self._block_count} blocks"
            raise CacheError(Code.OUT_OF_RANGE, message)
        size, ranges = len(blocks) * self._block_bytes, []
        for part in parts:
            start = self._address(part.buffer, part.offset_bytes + part.size_bytes, "a range")
            if part.size_bytes:
                ranges.append((start + part.offset_bytes, part.size_bytes))
                size += part.size_bytes
        if not 0 < size <= _LARGEST_SEGMENT:
            raise _invalid(f"the segment has {size} bytes; it must have 1 byte to 1 GiB")
        runs = len(blocks) * self._runs_per_block + len(ranges)
        if runs > _MOST_RUNS:
            raise _invalid(
                f"the segment lies in {runs} separate pieces and the limit is "
                f"{_MOST_RUNS}; permute the axes into their order in memory"
            )
        return DeviceSegment(place.position, place.group, size, self, blocks, ranges, runs)

    def pieces(self, segments: Sequence[DeviceSegment], largest: int) -> tuple[Numbers, Numbers]:
        """The addresses and sizes of segments that all have the same number of blocks."""
        if segments[0].blocks:
            pattern = self._pattern(len(segments[0].blocks), largest)
            blocks = np.array([segment.blocks for segment in segments], np.int64)
            table = blocks.take(pattern.which, axis=1) * pattern.strides + pattern.starts
            addresses, sizes = table.ravel(), np.tile(pattern.sizes, len(segments))
        else:
            ranges = np.array([part for segment in segments for part in segment.ranges], np.int64)
            whole, skipped, sizes = _cut(ranges[:, 1], largest)
            addresses = ranges[whole, 0] + skipped
        if self._sparse:
            self._sparse.check(addresses, sizes)
        return addresses, sizes

    def _pattern(self, blocks: int, largest: int) -> _Pattern:
        if pattern := self._patterns.get((blocks, largest)):
            return pattern
        starts, which = [], []
        for plane in self._planes:
            runs = np.array([plane.offset], np.int64)
            for times, stride in plane.repeats:
                runs = np.add.outer(runs, np.arange(times) * stride).ravel()
            starts.append(np.tile(runs, blocks))
            which.append(np.repeat(np.arange(blocks), len(runs)))
        counts = list(map(len, starts))
        strides = np.repeat([plane.block_stride for plane in self._planes], counts)
        whole, skipped, sizes = _cut(np.repeat([p.run for p in self._planes], counts), largest)
        first = np.concatenate(starts)[whole] + skipped
        pattern = _Pattern(first, strides[whole], np.concatenate(which)[whole], sizes)
        if len(self._patterns) >= _MOST_PATTERNS:
            self._patterns.clear()
        self._patterns[blocks, largest] = pattern
        return pattern

    def _checked(self, plane: Plane, index: int) -> Plane:
        """The plane with its address as `offset`, and with contiguous repeats folded into `run`."""
        name, run = f"layout.planes[{index}]", plane.run
        repeats = [Stride(*repeat) for repeat in plane.repeats if repeat[0] != 1]
        blocks = Stride(self._block_count, plane.block_stride if self._block_count > 1 else 0)
        if len(plane.repeats) > MAX_REPEATS:
            raise _invalid(f"{name} has {len(plane.repeats)} repeats; the limit is {MAX_REPEATS}")
        if not 0 < run * _count_runs(plane) <= _LARGEST_SEGMENT:
            raise _invalid(f"{name}: one block must have 1 byte to 1 GiB")
        if any(times > 1 and stride < run for times, stride in (blocks, *repeats)):
            raise _invalid(f"{name}: a stride is less than the run of {run} bytes, so runs overlap")
        reach = sum((times - 1) * stride for times, stride in (blocks, *repeats))
        start = self._address(plane.buffer, plane.offset + reach + run, f"{name}: the last block")
        while repeats and repeats[-1].stride == run:
            run *= repeats.pop().times
        return Plane(plane.buffer, start + plane.offset, blocks.stride, run, repeats)

    def _address(self, buffer: int, end: int, what: str) -> int:
        if buffer >= len(self._spans):
            raise _invalid(f"{what} is in buffer {buffer}, but there are {len(self._spans)}")
        address, size = self._spans[buffer]
        if end > size:
            message = f"{what} ends at byte {end}, outside buffer {buffer} of {size} bytes"
            raise CacheError(Code.OUT_OF_RANGE, message)
        return address


def pieces_of(segments: Sequence[DeviceSegment], largest: int) -> tuple[Numbers, Numbers]:
    """Addresses and sizes, in the order of the segments' bytes. No size is above `largest`."""
    alike = itertools.groupby(segments, lambda segment: (segment.geometry, len(segment.blocks)))
    parts: list[tuple[Numbers, Numbers]] = [
        geometry.pieces(list(members), largest) for (geometry, _), members in alike
    ]
    if len(parts) == 1:
        return parts[0]
    addresses, sizes = zip(*parts, strict=True)
    return np.concatenate(addresses), np.concatenate(sizes)


def _cut(sizes: Numbers, largest: int) -> tuple[Numbers, Numbers, Numbers]:
    """For each piece: the index of the run that it is cut from, its offset there, and its size."""
    counts = -(-sizes // largest)
    whole = np.repeat(np.arange(len(sizes)), counts)
    skipped = (np.arange(len(whole)) - (np.cumsum(counts) - counts)[whole]) * largest
    return whole, skipped, np.minimum(sizes[whole] - skipped, largest)


def _count_runs(plane: Plane) -> int:
    return math.prod(times for times, _ in plane.repeats)


def _invalid(message: str) -> CacheError:
    return CacheError(Code.INVALID_ARGUMENT, message)
