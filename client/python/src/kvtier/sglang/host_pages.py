"""The pages of one of SGLang's host pools, as arrays over the pool's own memory."""

from collections.abc import Iterable
from typing import Any

import torch

from kvtier._arrays import Bytes, host_bytes


class HostPages:
    """Raises ValueError for a pool that does not say where its pages are."""

    def __init__(self, name: str, pool: Any) -> None:
        self.pool = pool
        try:
            self.runs = [len(run) for run in self.at(torch.arange(pool.page_size), 1)[0]]
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise ValueError(
                f"the {name} pool, a {type(pool).__name__} with the layout {pool.layout}, has no "
                f"zero-copy access ({error}); try --hicache-mem-layout page_first"
            ) from None

    def at(self, indices: torch.Tensor, count: int) -> list[list[Bytes]]:
        """Each page's pieces. `indices` has the slot of each token of the `count` pages."""
        if len(indices) != count * self.pool.page_size:
            raise ValueError(f"{len(indices)} host slots do not make {count} pages")
        if not 0 <= int(indices.min()) <= int(indices.max()) < self.pool.size:
            raise ValueError(f"a host slot is outside the pool's {self.pool.size}")
        addresses, sizes = map(_flatten, self.pool.get_page_buffer_meta(indices))
        runs = [host_bytes(self.pool, *run) for run in zip(addresses, sizes, strict=True) if run[1]]
        step, rest = divmod(len(runs), count)
        if rest or not step:
            raise ValueError(f"{len(runs)} pieces do not make {count} pages")
        return [runs[start : start + step] for start in range(0, len(runs), step)]


def _flatten(entries: Iterable[int | list[int]]) -> list[int]:
    """A pool that keeps scales apart from their values gives a list for each entry."""
    return [n for entry in entries for n in (entry if isinstance(entry, list) else [entry])]
