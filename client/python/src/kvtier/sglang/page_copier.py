"""Moves pages between one host pool and the daemon, in one copy where the pool is shared.

SGLang reuses a page as soon as a call returns, even after a timeout. That is harmless for a
publish, since the daemon stores nothing that it reads late. A load goes straight into the pool only
while `SparePages` can stand in for its pages. All else goes through `restore` and `store`.
"""

from collections.abc import Sequence

import torch

from kvtier import (
    CacheError,
    Client,
    Lease,
    LoadResult,
    Namespace,
    Placement,
    PublishResult,
    Region,
    Segment,
)
from kvtier._deadline import Deadline
from kvtier.sglang.host_pages import HostPages
from kvtier.sglang.spare_pages import SparePages, spare_pages_of
from kvtier.sglang.startup import log

_MAPPED_BYTES_PER_SECOND = 1e9  # The daemon fills its page tables as it takes a region.


class PageCopier:
    """Thread-safe. `slots` has passed `HostPages.check`, and starts at position `first`.

    Some pools use the slots of the KV's pool and never allocate any. SGLang does not say which,
    so only the KV's pool can have spare pages.
    """

    def __init__(self, client: Client, pages: HostPages, timeout: float, *, is_kv: bool) -> None:
        self.pages = pages
        self._client = client
        self._timeout = timeout
        self._region: Region | None = None
        self._spares: SparePages | None = None
        if shared := pages.shared():
            # Whatever the daemon answers, so that all ranks set the same number aside.
            self._spares = spare_pages_of(pages.pool) if is_kv else None
            mapping = sum(memory.size for memory in shared.buffers) / _MAPPED_BYTES_PER_SECOND
            try:
                self._region = client.register(*shared, timeout=timeout + mapping)
            except CacheError as error:
                log.warning("kvtier: pages are copied twice, as the pool was refused: %s", error)
        elif is_kv:
            log.info(
                'kvtier: the daemon cannot map the host pool; for faster copies, add "allocator": '
                '"shm" to the extra config, and name kvtier in $SGLANG_PLUGINS if that is set'
            )

    def restore(self, lease: Lease, first: int, slots: torch.Tensor) -> LoadResult:
        deadline, region, spares = Deadline(self._timeout), self._region, self._spares
        while region and spares and spares.count:
            part = slots[: spares.count * self.pages.page_size]
            if not spares.lend(part):
                break
            try:
                places = self._placements(region, first, part)
                load = self._client.load(lease, places, timeout=deadline.left)
            except Exception:  # It has not started.
                spares.take_back()
                raise
            load.blocks_free.add_done_callback(lambda _: spares.take_back())
            result, slots = load.result(), slots[len(part) :]
            if not result.complete or not len(slots):
                return result
            first += len(places)
        return self._client.restore(lease, self._segments(first, slots), timeout=deadline.left)

    def store(
        self, space: Namespace, keys: Sequence[bytes], first: int, slots: torch.Tensor
    ) -> PublishResult:
        if not self._region:
            sources = self._segments(first, slots)
            return self._client.store(space, keys, sources, timeout=self._timeout)
        places = self._placements(self._region, first, slots)
        with self._client.publish(space, keys, places, timeout=self._timeout) as publish:
            return publish.result()

    def _placements(self, region: Region, first: int, slots: torch.Tensor) -> list[Placement]:
        numbers = self.pages.numbers(slots)
        return [Placement(at, region, (number,)) for at, number in enumerate(numbers, first)]

    def _segments(self, first: int, slots: torch.Tensor) -> list[Segment]:
        return [Segment(at, runs) for at, runs in enumerate(self.pages.at(slots), first)]
