"""Learns how long prompts are, so that the daemon's hit rate counts all of their tokens.

SGLang shows a backend only a prompt's whole pages, and none if they are too few to prefetch.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

from kvtier._engines.hooks import wrap

_REMEMBERED_REQUESTS = 4096

_tail_tokens = contextvars.ContextVar("tail_tokens", default=0)


class PromptLengths:
    def __init__(self) -> None:
        self.count_miss: Callable[[int], None] | None = None
        """Called with the tokens that a request lacks, if SGLang will not look them up."""
        self._lengths: dict[int, int] = {}
        """By the hash of a request's id, oldest first. Only the scheduler's thread changes it."""

    def tail_tokens(self) -> int:
        """Those after the last page of the prompt that this thread is looking up."""
        return _tail_tokens.get()

    def around_prefetch(
        self, prefetch: Callable[..., Any], scheduler: Any, request: Any, *rest: Any, **options: Any
    ) -> Any:
        if not (count_miss := self.count_miss):
            return prefetch(scheduler, request, *rest, **options)
        is_new = hash(request.rid) not in self._lengths
        length = len(request.origin_input_ids) + len(request.output_ids)
        self._lengths[hash(request.rid)] = length
        if len(self._lengths) > _REMEMBERED_REQUESTS:
            del self._lengths[next(iter(self._lengths))]
        result = prefetch(scheduler, request, *rest, **options)
        lacking = length - request.prefix_len - request.host_hit_length
        fewest = getattr(scheduler.tree_cache, "prefetch_threshold", 0)
        if is_new and lacking - _tail_of(length, scheduler.page_size) < fewest:
            count_miss(max(0, lacking))
        return result

    def around_query(self, query: Callable[..., Any], controller: Any, operation: Any) -> Any:
        length = self._lengths.get(hash(operation.request_id))
        earlier = _tail_tokens.set(_tail_of(length, controller.page_size) if length else 0)
        try:
            return query(controller, operation)
        finally:
            _tail_tokens.reset(earlier)


@functools.cache
def prompt_lengths() -> PromptLengths:
    """One for the process, as the hooks are."""
    lengths = PromptLengths()
    wrap(Scheduler, "_prefetch_kvcache", lengths.around_prefetch)
    wrap(HybridCacheController, "_storage_hit_query", lengths.around_query)
    return lengths


def _tail_of(length: int, page_tokens: int) -> int:
    """SGLang always computes the last token, and so the page that holds it."""
    return (length - 1) % page_tokens + 1
