"""Calls copy_pieces.c, which moves any number of pieces on the calling thread without the GIL."""

import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .cache import require
from .work import Addresses, Shape

_library = ctypes.CDLL(str(Path(sys.prefix).with_name("copy_pieces.so")))
_library.copy_pieces.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_size_t] * 2
_library.copy_pieces.restype = None


def copy_pieces(targets: Addresses, sources: Addresses, piece_bytes: int) -> None:
    require(targets.shape == sources.shape, f"{targets.shape} targets for {sources.shape} sources")
    targets, sources = np.ascontiguousarray(targets), np.ascontiguousarray(sources)
    _library.copy_pieces(targets.ctypes.data, sources.ctypes.data, targets.size, piece_bytes)


def packed(starts: Sequence[int], shape: Shape) -> Addresses:
    """The pieces of segments that each lie in one run, as `Buffer.addresses` orders them."""
    offsets = np.arange(0, shape.segment_bytes, shape.piece_bytes)
    return np.array(starts, np.int64)[:, None] + offsets
