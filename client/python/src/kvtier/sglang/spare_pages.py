"""Keeps SGLang off the pages that a stalled daemon may still write into.

After a load has timed out, SGLang frees its pages and soon allocates them again. They cannot simply
be withheld: the ranks stay in step only while their pools have equally many free pages. So every
rank sets the same number of spare pages aside. Whenever the pool would hand out a page that the
daemon still has, it hands out a spare one, and keeps the other in its place.
"""

import threading
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.mem_cache.pool_host.base import HostKVCache
from sglang.srt.runtime_context import get_memory

from kvtier._engines.hooks import wrap

_MOST_PAGES = 128  # One call of SGLang's.
_POOL_PAGES_PER_SPARE = 32
_ATTRIBUTE = "kvtier_spare_pages"


class SparePages:
    """Thread-safe. It stays with its pool, because a stalled load can outlast the backend."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._lending = threading.Lock()
        self._lent: torch.Tensor | None = None
        self._allocate = pool.alloc
        self._set_aside()
        wrap(pool, "alloc", self._alloc)
        wrap(pool, "clear", self._clear)

    @property
    def count(self) -> int:
        """How many pages the daemon may have at a time."""
        return len(self._spare) // int(self._pool.page_size)

    def lend(self, slots: torch.Tensor) -> bool:
        """Call it before a load into these slots. False if the daemon still has earlier ones."""
        if len(slots) > len(self._spare) or not self._lending.acquire(blocking=False):
            return False
        self._lent = slots.to("cpu", copy=True)
        return True

    def take_back(self) -> None:
        """Call it once the daemon can no longer write into the slots."""
        self._lent = None
        self._lending.release()

    def _set_aside(self) -> None:
        """A pool that is in use may have too few free pages. It then has none until a flush."""
        page_size = self._pool.page_size
        pages = min(_MOST_PAGES, self._pool.size // page_size // _POOL_PAGES_PER_SPARE)
        slots = self._allocate(pages * page_size)
        self._spare = torch.empty(0, dtype=torch.int64) if slots is None else slots.clone()

    def _clear(self, clear: Callable[[], None]) -> None:
        with self._pool.lock:
            clear()
            self._set_aside()

    def _alloc(self, alloc: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        with self._pool.lock:
            slots, lent = alloc(*arguments, **options), self._lent
            if slots is None or lent is None or not (unsafe := torch.isin(slots, lent)).any():
                return slots
            # There are enough safe ones, since no more slots are lent than are spare.
            kept, is_lent = slots[unsafe], torch.isin(self._spare, lent)
            safe = self._spare[~is_lent]
            self._spare = torch.cat([safe[len(kept) :], self._spare[is_lent], kept])
            return slots.masked_scatter(unsafe, safe[: len(kept)])


def spare_pages_of(pool: Any) -> SparePages | None:
    """None for a pool with an allocator of its own, which might move or share its pages.

    None also for a pool that is only a buffer. SGLang then waits for as many pages as it has in
    all, and would wait for ever if some were set aside.
    """
    if getattr(get_memory(), "hicache_host_memory_mode", None) == "buffer_only":
        return None
    kind = type(pool)
    if (kind.alloc, kind.clear) != (HostKVCache.alloc, HostKVCache.clear):
        return None
    if not hasattr(pool, _ATTRIBUTE):
        setattr(pool, _ATTRIBUTE, SparePages(pool))
    spares: SparePages = getattr(pool, _ATTRIBUTE)
    return spares
