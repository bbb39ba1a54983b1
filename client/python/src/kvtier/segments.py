"""Segments in memory that the daemon cannot see, and the bulk copies to and from it."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtier._arrays import Array, Bytes, Strided, host_bytes, is_tensor, locate
from kvtier._host_copies import HostCopies


class Segment(NamedTuple):
    """`data` is an array or a list of them, of any dtype and strides; tensors may be on a GPU.

    The segment's bytes are those of each array in turn, in index order.
    """

    position: int
    data: Array | Sequence[Array]
    group: int = 0


class Payload:
    """A checked segment. Each array takes one copy, which runs without the GIL."""

    def __init__(self, segment: Segment, *, writing: bool) -> None:
        self.position, data, self.group = segment
        self._arrays = [
            locate(each) for each in (data if isinstance(data, list | tuple) else [data])
        ]
        self.size = sum(array.size for array in self._arrays)
        if not self._arrays or not all(array.size for array in self._arrays):
            raise ValueError(f"the segment at position {self.position} has an empty array or none")
        for array in self._arrays:
            if writing and not array.writable:
                raise ValueError(f"an array at position {self.position} is read-only; pass a copy")
            if array.on_device and not is_tensor(array.owner):
                raise ValueError("only torch can copy device arrays; use torch.as_tensor, or load")

    def fill(self, pieces: Sequence[Bytes], copies: HostCopies) -> None:
        """From flat pieces whose sizes add up to `size`. It is complete once `copies` have run."""
        rest = list(reversed(pieces))
        for array in self._arrays:
            parts = _take(rest, array.size)
            if array.contiguous and not array.on_device:
                target = [host_bytes(array, array.address, array.size)]
                for part in parts:
                    copies.add(_take(target, len(part))[0], part)
            else:
                joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
                _copy(array.owner, _shaped_like(array, joined))

    def copy_to(self, flat: Bytes, copies: HostCopies) -> None:
        rest = [flat]
        for array in self._arrays:
            (part,) = _take(rest, array.size)
            if array.contiguous and not array.on_device:
                copies.add(part, host_bytes(array, array.address, array.size))
            else:
                _copy(_shaped_like(array, part), array.owner)


def _take(stack: list[Bytes], size: int) -> list[Bytes]:
    parts = []
    while size:
        piece = stack.pop()
        if len(piece) > size:
            stack.append(piece[size:])
        parts.append(piece[:size])
        size -= len(parts[-1])
    return parts


def _shaped_like(array: Strided, flat: Bytes) -> Array:
    if not is_tensor(array.owner):
        return flat.view(array.owner.dtype).reshape(array.shape)
    # torch has no read-only tensors, and warns about memory that is marked so.
    tensor = sys.modules["torch"].from_numpy(host_bytes(flat, flat.ctypes.data, len(flat)))
    return tensor.view(array.owner.dtype).view(array.shape)


def _copy(target: Array, source: Array) -> None:
    """With a GPU it runs on torch's current stream, and has ended on return."""
    if not is_tensor(target):
        np.copyto(target, source)
        return
    # Engines make their caches in inference mode, and only that mode may write into those.
    with sys.modules["torch"].inference_mode():
        target.copy_(source)
