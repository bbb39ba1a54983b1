"""Guesses which waiting requests vLLM's next step will take, so that their lookups can start early.

Looking further ahead would lease segments long before their load, and miss what is stored in the
meantime. A wrong guess costs only time: a step looks up any other request by itself.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from vllm.v1.request import Request

_SLOTS_PER_ENDING_REQUEST = 32
"""A request's end frees its slot just before a step, so a few are expected to end."""


class NextStep:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._slots = self._tokens = 0

    def begin(self) -> Iterator[Request]:
        """Empties the guess, and returns the waiting requests in their order."""
        scheduler = self._scheduler
        slots = scheduler.max_num_active_reqs
        self._slots = slots + slots // _SLOTS_PER_ENDING_REQUEST - len(scheduler.running)
        free_blocks = scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        self._tokens = min(scheduler.max_num_scheduled_tokens, free_blocks * scheduler.block_size)
        return itertools.chain(scheduler.async_kv_waiting, scheduler.waiting)

    def has_room(self) -> bool:
        return self._slots > 0 and self._tokens > 0

    def add(self, tokens: int) -> None:
        """Counts a request that has that many tokens to compute or load."""
        self._slots -= 1
        self._tokens -= tokens
