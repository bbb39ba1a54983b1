"""Segments in memory that the daemon cannot see, and the bulk copies to and from it."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kvtier._arrays import Array, Bytes, host_array, host_bytes, is_tensor
from kvtier._host_copies import HostCopies

_BYTE = np.dtype(np.uint8)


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
        arrays = data if isinstance(data, list | tuple) else (data,)
        self._arrays = [_simplest(array, writing) for array in arrays]
        sizes = [array.nbytes for array in self._arrays]
        if not sizes or 0 in sizes:
            raise ValueError(f"the segment at position {self.position} has an empty array or none")
        self.size: int = sum(sizes)

    def fill(self, pieces: Sequence[Bytes], copies: HostCopies) -> None:
        """From flat pieces whose sizes add up to `size`. It is complete once `copies` have run."""
        if len(pieces) == 1 == len(self._arrays) and _is_flat(self._arrays[0]):
            copies.add(self._arrays[0], pieces[0])
            return
        rest = list(reversed(pieces))
        for array in self._arrays:
            parts = _take(rest, array.nbytes)
            if _is_flat(array):
                room = [array]
                for part in parts:
                    copies.add(_take(room, len(part))[0], part)
            else:
                joined = parts[0] if len(parts) == 1 else np.concatenate(parts)
                _copy(array, _shaped_like(array, joined))

    def copy_to(self, flat: Bytes, copies: HostCopies) -> None:
        rest = [flat]
        for array in self._arrays:
            (part,) = _take(rest, array.nbytes)
            if _is_flat(array):
                copies.add(part, array)
            else:
                _copy(_shaped_like(array, part), array)


def _simplest(array: Array, writing: bool) -> Array:
    """Flat bytes over contiguous host memory; otherwise the NumPy array or tensor itself."""
    if type(array) is np.ndarray and array.ndim == 1 and array.dtype is _BYTE:
        flags = array.flags
        if flags.c_contiguous and flags.writeable:
            return array
    if is_tensor(array):
        if array.is_cpu and array.is_contiguous():
            return host_bytes(array, array.data_ptr(), array.nbytes)
        return array
    if hasattr(array, "__cuda_array_interface__"):
        raise ValueError("only torch can copy device arrays; use torch.as_tensor, or load")
    host = host_array(array)
    flags = host.flags
    if writing and not flags.writeable:
        raise ValueError(f"a target of shape {host.shape} is read-only; pass a writable one")
    return host.reshape(-1).view(np.uint8) if flags.c_contiguous else host


def _is_flat(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.flags.c_contiguous


def _take(stack: list[Bytes], size: int) -> list[Bytes]:
    parts = []
    while size:
        piece = stack.pop()
        if len(piece) > size:
            stack.append(piece[size:])
            piece = piece[:size]
        parts.append(piece)
        size -= len(piece)
    return parts


def _shaped_like(array: Array, flat: Bytes) -> Array:
    if not is_tensor(array):
        return flat.view(array.dtype).reshape(array.shape)
    # torch has no read-only tensors, and warns about memory that is marked so.
    tensor = sys.modules["torch"].from_numpy(host_bytes(flat, flat.ctypes.data, len(flat)))
    return tensor.view(array.dtype).view(array.shape)


def _copy(target: Array, source: Array) -> None:
    """With a GPU it runs on torch's current stream, and has ended on return."""
    if not is_tensor(target):
        np.copyto(target, source)
        return
    # Engines make their caches in inference mode, and only that mode may write into those.
    with sys.modules["torch"].inference_mode():
        target.copy_(source)
