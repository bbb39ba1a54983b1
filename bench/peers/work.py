"""The work that every cache is given, and the check of what comes back."""

import mmap
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

MIB = 1 << 20
GIB = 1 << 30
SEGMENT_SIZES = (MIB, 32 * MIB)  # Those of kvtier-bench.
TOKENS_PER_SEGMENT = 256


@dataclass(frozen=True)
class Prefix:
    """A chain of segments, each with a block of the buffer."""

    number: int
    """Decides the keys and the content, so a new number is a prefix that no cache has seen."""
    segment_bytes: int
    blocks: list[int]
    """By position."""

    @staticmethod
    def shuffled(number: int, segment_bytes: int, total_bytes: int) -> "Prefix":
        blocks = np.random.default_rng().permutation(total_bytes // segment_bytes).tolist()
        return Prefix(number, segment_bytes, blocks)

    def __len__(self) -> int:
        return len(self.blocks)

    def names(self) -> list[str]:
        """Keys, for the caches that take strings."""
        return [f"{self.number:016x}{position:016x}" for position in range(len(self))]


class Buffer:
    """The worker's memory: the source of publishes, and the destination of restores.

    It maps a sealed memfd, so that every cache works on the very same pages.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        mapping = mmap.mmap(fd, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self.bytes: npt.NDArray[np.uint8] = np.frombuffer(mapping, np.uint8)
        self.size = self.bytes.size
        self.address: int = self.bytes.ctypes.data
        self._noise = np.random.default_rng().integers(1 << 62, size=MIB // 8)

    def addresses(self, prefix: Prefix) -> list[int]:
        return [self.address + block * prefix.segment_bytes for block in prefix.blocks]

    def fill(self, prefix: Prefix) -> None:
        for piece, stamp in self._pieces(prefix):
            np.bitwise_xor(self._noise, stamp, out=piece)

    def erase(self) -> None:
        self.bytes.fill(0)

    def holds(self, prefix: Prefix) -> bool:
        """Compares every byte with what `fill` writes."""
        return all(np.array_equal(at ^ stamp, self._noise) for at, stamp in self._pieces(prefix))

    def _pieces(self, prefix: Prefix) -> list[tuple[npt.NDArray[np.int64], int]]:
        """Each MiB of the prefix, with a number that no other MiB of any prefix has."""
        blocks = self.bytes.view(np.int64).reshape(len(prefix), -1, self._noise.size)
        pieces = [piece for block in prefix.blocks for piece in blocks[block]]
        return [(piece, prefix.number << 32 | index) for index, piece in enumerate(pieces)]
