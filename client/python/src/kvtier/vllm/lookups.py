"""Asks the daemon from other threads, so that a slow one never holds up the scheduler's loop.

A step that goes on without an answer runs with less work than it could. So each step has one short
allowance for waiting, which prompt answers top up.
"""

import threading
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from kvtier import Client, Decline, Lease, MissReason, Namespace
from kvtier._engines.faults import FaultLog
from kvtier.vllm.keys import RequestKeys
from kvtier.vllm.lookup_threads import LookupThreads
from kvtier.vllm.startup import VllmSettings
from kvtier.vllm.stats import Recorder

_MOST_PASSING_PER_STEP = 64
_WAIT_SECONDS_PER_STEP = 0.005
_WAIT_SECONDS_PER_ANSWER = 0.001
_RENEW_AFTER_SECONDS = 10
_STALL_SHARE_OF_TIMEOUT = 0.1


class Question(NamedTuple):
    space: Namespace
    request_id: bytes
    keys: RequestKeys
    length: int
    have: int
    tokens: int
    """The whole length of the request, or 0 if it must not load."""


class Answer(NamedTuple):
    lease: Lease | None
    stored: int
    """How many positions from the prompt's start need no saving."""


class Lookup:
    """Much cheaper to make and to poll than a Future."""

    __slots__ = ("answer", "have", "is_done", "running", "started", "was_needed")

    def __init__(self, have: int) -> None:
        self.have = have
        self.started = time.monotonic()
        self.answer: Answer | None = None
        """Stays None for a request that must do without the cache."""
        self.is_done = self.was_needed = False
        self.running = threading.Lock()
        self.running.acquire()

    def is_outdated(self, have: int) -> bool:
        """A request can wait for blocks for longer than a lease lasts, and lose its local hit."""
        return self.is_done and (
            have < self.have or time.monotonic() - self.started > _RENEW_AFTER_SECONDS
        )


class Lookups:
    """For the scheduler's thread."""

    def __init__(
        self,
        client: Client,
        settings: VllmSettings,
        gpus: Sequence[str],
        faults: FaultLog,
        stats: Recorder,
    ) -> None:
        """`gpus` has each shard's, since a GPU tier is of use only to the rank on that GPU."""
        self._client = client
        self._settings = settings
        self._gpus = gpus
        self._faults = faults
        self._stats = stats
        self._wait_left = _WAIT_SECONDS_PER_STEP
        self._silent_since: float | None = None
        """When a wait first ran out, if no lookup has ended since."""
        self._is_closed = False
        self._has_met_held_up = False
        """Whether this step lacks an answer that an earlier step needed too."""
        self._started_in_step = 0
        self._threads = LookupThreads()

    def start(self, question: Question) -> Lookup:
        lookup = Lookup(question.have)
        self._started_in_step += 1
        self._threads.add(
            partial(self._run, lookup, question), partial(self._is_on_this_node, lookup, question)
        )
        return lookup

    def are_behind(self) -> bool:
        """Whether this step should start no more of them.

        Once a step has stopped waiting, vLLM asks about every request in its queue. Their lookups
        would lease too much too early, and time out behind each other. But some must pass a lookup
        that is held up, as by the shared store, since they may be hits. Only if the daemon has
        stalled do they all start, so that their timeouts run at the same time.
        """
        may_pass = self._has_met_held_up and self._started_in_step < _MOST_PASSING_PER_STEP
        if self._wait_left > 0 or may_pass:
            return False
        since, patience = self._silent_since, self._settings.lookup_timeout
        return since is None or time.monotonic() - since < patience * _STALL_SHARE_OF_TIMEOUT

    def wait_briefly(self, lookup: Lookup) -> bool:
        """Returns whether it is done. Only the first step that needs it waits."""
        is_new, lookup.was_needed = not lookup.was_needed, True
        self._has_met_held_up |= not is_new
        if is_new and self._wait_left > 0:
            began = time.monotonic()
            if lookup.running.acquire(timeout=self._wait_left):
                left = self._wait_left - (time.monotonic() - began) + _WAIT_SECONDS_PER_ANSWER
                self._wait_left = min(left, _WAIT_SECONDS_PER_STEP)
            else:
                self._wait_left, self._silent_since = 0, self._silent_since or began
        return lookup.is_done

    def note_step(self) -> None:
        self._wait_left = _WAIT_SECONDS_PER_STEP
        self._has_met_held_up, self._started_in_step = False, 0

    def has_timed_out(self, lookup: Lookup) -> bool:
        """Counts the wait for a thread too."""
        if time.monotonic() - lookup.started < self._settings.lookup_timeout:
            return False
        self._faults.note("lookup", f"no answer within {self._settings.lookup_timeout} s")
        return True

    def close(self) -> None:
        self._is_closed = True
        self._threads.close()

    def _is_on_this_node(self, lookup: Lookup, question: Question) -> bool:
        """A probe never waits for the shared store, nor does the lookup of a full hit."""
        if self._is_closed or self.has_timed_out(lookup):
            return False
        try:
            question.keys.read_inputs()
            keys, timeout = question.keys.first(question.length), self._settings.lookup_timeout
            have = min(question.have, len(keys))
            hit = self._client.probe(question.space, keys, have=have, timeout=timeout)
            return hit.length == len(keys)
        except Exception:  # The lookup itself will meet it, and report it.
            return False

    def _run(self, lookup: Lookup, question: Question) -> None:
        try:
            if not self._is_closed and not self.has_timed_out(lookup):
                lookup.answer = self._ask(*question)
        except Exception as error:  # Its message could quote the request.
            self._faults.note("lookup", type(error).__name__)
        lookup.is_done, self._silent_since = True, None
        lookup.running.release()

    def _ask(
        self,
        space: Namespace,
        request_id: bytes,
        source: RequestKeys,
        length: int,
        have: int,
        tokens: int,
    ) -> Answer | None:
        source.read_inputs()
        keys, timeout = source.first(length), self._settings.lookup_timeout
        have = min(have, len(keys))
        tail_tokens = tokens - len(keys) * space.spec.tokens_per_segment
        if not keys:
            self._client.count_miss(space, tail_tokens, request_id=request_id)
            return Answer(None, 0)
        source.last_looked_up, began = keys[-1], time.monotonic()
        lease = self._client.acquire(
            space,
            keys,
            have=have,
            tail_tokens=tail_tokens,
            request_id=request_id,
            lease_seconds=2 * _RENEW_AFTER_SECONDS + self._settings.transfer_timeout,
            devices=self._gpus,
            timeout=timeout,
        )
        self._stats.add("seconds", "lookup", time.monotonic() - began)
        self._stats.add("lookups", _result_of(lease))
        self._faults.note_miss(lease.miss)
        if lease.error:
            self._faults.note("lookup", lease.error)
            return None
        # vLLM's own cache can hold a head that the daemon has lost or never had.
        head = self._client.probe(space, keys[:have], timeout=timeout).length if have else 0
        return Answer(lease, lease.length if head == have else head)


def _result_of(lease: Lease) -> str:
    if lease.error:
        return "error"
    if lease.declined != Decline.NONE:
        return "declined"
    if lease.miss.reason != MissReason.NONE:
        return lease.miss.reason.name
    return "hit" if lease.is_hit else "not_needed"
