"""Where a paged cache keeps each block. Sizes, offsets and strides are in bytes."""

from collections.abc import Sequence
from typing import NamedTuple

from kvtier._arrays import Strided
from kvtier.v1 import cache_pb2 as pb

MAX_REPEATS = 4


class Stride(NamedTuple):
    times: int
    stride: int


class Plane(NamedTuple):
    """One tensor. Block b is the runs of `run` bytes at

        offset + b * block_stride + i0 * repeats[0].stride + i1 * repeats[1].stride + ...

    with the last repeat varying fastest.
    """

    buffer: int
    offset: int
    block_stride: int
    run: int
    repeats: Sequence[Stride] = ()


class Layout(NamedTuple):
    """A segment's bytes are ordered by plane, then by block, then by run."""

    block_count: int = 0
    planes: Sequence[Plane] = ()


class Range(NamedTuple):
    buffer: int
    offset: int
    size: int


def plane_of(array: Strided, block_axis: int, buffer: int, offset: int) -> Plane:
    """The plane whose block b has the bytes of `array.take(b, block_axis)`, in index order."""
    inner = [Stride(*axis) for axis in zip(array.shape, array.strides, strict=True)]
    blocks = inner.pop(block_axis)
    run = array.item_size
    repeats: list[Stride] = []
    for axis in reversed(inner):
        if axis.times == 1:
            continue
        if not repeats and axis.stride == run:
            run *= axis.times
        elif repeats and axis.stride == repeats[0].times * repeats[0].stride:
            repeats[0] = Stride(axis.times * repeats[0].times, repeats[0].stride)
        else:
            repeats.insert(0, axis)
    if any(axis.times > 1 and axis.stride < run for axis in (blocks, *repeats)):
        raise ValueError(f"the strides {array.strides} overlap or go backwards; pass a plain view")
    if len(repeats) > MAX_REPEATS:
        raise ValueError(
            f"a block is strided along {len(repeats)} axes and the limit is {MAX_REPEATS}; "
            "permute the axes into their order in memory"
        )
    return Plane(buffer, offset, max(blocks.stride, run), run, tuple(repeats))


def layout_message(layout: Layout) -> pb.Layout:
    planes = [
        pb.Plane(
            buffer=plane.buffer,
            offset_bytes=plane.offset,
            block_stride_bytes=plane.block_stride,
            run_bytes=plane.run,
            repeats=[pb.Stride(count=times, stride_bytes=step) for times, step in plane.repeats],
        )
        for plane in layout.planes
    ]
    return pb.Layout(block_count=layout.block_count, planes=planes)
