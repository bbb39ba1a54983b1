"""The pages of one of SGLang's host pools: as arrays over its memory, or as a region's blocks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from kvtier import Layout, Plane, SharedMemory
from kvtier._arrays import Bytes, host_bytes, locate
from kvtier.memory import memory_holding


class SharedPool(NamedTuple):
    buffers: list[SharedMemory]
    layout: Layout
    """Block n is page n, with its bytes in the order of `HostPages.at`."""


class HostPages:
    """Raises ValueError for a pool that does not say where its pages are.

    `slots` has the slot of each token of some pages.
    """

    def __init__(self, name: str, pool: Any) -> None:
        self.pool = pool
        self.page_size: int = pool.page_size
        try:
            self.runs = [len(run) for run in self._page(0)]
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(
                f"the {name} pool, a {type(pool).__name__} with the layout {pool.layout}, has no "
                f"zero-copy access ({error}); try --hicache-mem-layout page_first"
            ) from None

    def check(self, slots: torch.Tensor, count: int) -> None:
        if len(slots) != count * self.page_size:
            raise ValueError(f"{len(slots)} host slots do not make {count} pages")
        rows = slots.cpu().numpy().reshape(count, -1)
        if not 0 <= rows.min() <= rows.max() < self.pool.size:
            raise ValueError(f"a host slot is outside the pool's {self.pool.size}")
        if (rows[:, 0] % self.page_size).any() or (rows[:, 1:] - rows[:, :-1] != 1).any():
            raise ValueError("the host slots are not those of whole pages")

    def numbers(self, slots: torch.Tensor) -> list[int]:
        return [slot // self.page_size for slot in slots[:: self.page_size].tolist()]

    def at(self, slots: torch.Tensor) -> list[list[Bytes]]:
        """Each page's pieces."""
        if not (count := len(slots) // self.page_size):
            return []
        addresses, sizes = map(_flatten, self.pool.get_page_buffer_meta(slots))
        runs = [host_bytes(self.pool, *run) for run in zip(addresses, sizes, strict=True) if run[1]]
        step, rest = divmod(len(runs), count)
        if rest or not step:
            raise ValueError(f"{len(runs)} pieces do not make {count} pages")
        return [runs[start : start + step] for start in range(0, len(runs), step)]

    def shared(self) -> SharedPool | None:
        """None unless the pool is in shared memory, with each piece at a constant stride."""
        count = self.pool.size // self.page_size
        if count < 2:
            return None
        buffers: list[SharedMemory] = []
        planes = []
        for pieces in zip(self._page(0), self._page(1), self._page(count - 1), strict=True):
            first, second, last = map(locate, pieces)
            memory, stride = memory_holding(first), second.address - first.address
            is_even = stride >= first.size and last.address == first.address + (count - 1) * stride
            if not memory or not is_even or memory_holding(last) is not memory:
                return None
            if memory not in buffers:
                buffers.append(memory)
            offset = first.address - memory.address
            planes.append(Plane(buffers.index(memory), offset, stride, first.size))
        return SharedPool(buffers, Layout(count, planes))

    def _page(self, number: int) -> list[Bytes]:
        return self.at(torch.arange(self.page_size) + number * self.page_size)[0]


def _flatten(entries: Iterable[int | list[int]]) -> list[int]:
    """A pool that keeps scales apart from their values gives a list for each entry."""
    return [n for entry in entries for n in (entry if isinstance(entry, list) else [entry])]
