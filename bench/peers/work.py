"""The work that every cache is given, and the check of what comes back."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from . import kernel

MIB = 1 << 20
GIB = 1 << 30
TOKENS_PER_SEGMENT = 256

Addresses = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Shape:
    """How a segment lies in the worker's memory: in each plane, it has some blocks."""

    name: str
    segment_bytes: int
    planes: int = 1
    blocks: int = 1

    @property
    def pieces(self) -> int:
        return self.planes * self.blocks

    @property
    def piece_bytes(self) -> int:
        return self.segment_bytes // self.pieces


# Those of kvtier-bench. The last is how vLLM keeps 256 tokens of Llama 3.1 8B.
SMALL, LARGE, PAGED = SHAPES = (
    Shape("1 MiB", MIB),
    Shape("32 MiB", 32 * MIB),
    Shape("32 KiB pages", 32 * MIB, planes=64, blocks=16),
)
CROWDS = (1, 4, 16, 64)
"""The numbers of workers that share the restores of `max(CROWDS)` prompts."""


@dataclass(frozen=True)
class Prefix:
    """A chain of segments, each with its blocks of the buffer."""

    number: int
    """Decides the keys and the content, so a new number is a prefix that no cache has seen."""
    shape: Shape
    blocks: npt.NDArray[np.int64]
    """A row for each position."""

    def __len__(self) -> int:
        return len(self.blocks)

    def names(self) -> list[str]:
        """Keys, for the caches that take strings."""
        return [f"{self.number:016x}{position:016x}" for position in range(len(self))]


class Buffer:
    """The worker's memory: the source of publishes, and the destination of restores.

    It maps a sealed memfd, so that every cache works on the very same pages.
    """

    _STAMP_BYTES = min(shape.piece_bytes for shape in SHAPES)

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.size = os.fstat(fd).st_size
        self.bytes = kernel.map_huge_pages(fd, self.size)
        self.address: int = self.bytes.ctypes.data
        self._noise = np.random.default_rng().integers(1 << 62, size=self._STAMP_BYTES // 8)
        self._rows = self.bytes.view(np.int64).reshape(-1, self._noise.size)

    def place(self, shape: Shape, numbers: Sequence[int]) -> list[Prefix]:
        """Prefixes of one length that together fill the buffer's blocks, in a new random order."""
        blocks = np.random.default_rng().permutation(self.block_count(shape))
        shares = blocks.reshape(len(numbers), -1, shape.blocks)
        return [Prefix(number, shape, share) for number, share in zip(numbers, shares, strict=True)]

    def block_count(self, shape: Shape) -> int:
        return self.size // (shape.planes * shape.piece_bytes)

    def offsets(self, prefix: Prefix) -> Addresses:
        """A row for each position, with its pieces by plane and then by block."""
        shape = prefix.shape
        planes = np.arange(shape.planes) * (self.size // shape.planes)
        pieces = planes[None, :, None] + prefix.blocks[:, None, :] * shape.piece_bytes
        return pieces.reshape(len(prefix), shape.pieces)

    def addresses(self, prefix: Prefix) -> Addresses:
        return self.address + self.offsets(prefix)

    def fill(self, prefixes: Sequence[Prefix]) -> None:
        np.bitwise_xor(self._noise, self._stamps(prefixes), out=self._rows)

    def erase(self) -> None:
        self.bytes.fill(0)

    def holds(self, prefixes: Sequence[Prefix]) -> bool:
        """Compares every byte with what `fill` writes."""
        stamps, step = self._stamps(prefixes), 8
        return all(
            ((self._rows[at : at + step] ^ stamps[at : at + step]) == self._noise).all()
            for at in range(0, len(self._rows), step)
        )

    def _stamps(self, prefixes: Sequence[Prefix]) -> npt.NDArray[np.int64]:
        """For each row of the buffer, a number that no other row of any prefix has."""
        stamps = np.zeros((len(self._rows), 1), np.int64)
        for prefix in prefixes:
            within = np.arange(prefix.shape.piece_bytes // self._STAMP_BYTES)
            rows = (self.offsets(prefix).reshape(-1, 1) // self._STAMP_BYTES + within).ravel()
            stamps[rows, 0] = prefix.number << 32 | np.arange(rows.size)
        return stamps
