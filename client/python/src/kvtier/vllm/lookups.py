"""Asks the daemon from other threads, so that a slow one never holds up the scheduler's loop."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from kvtier import Client, Lease, Namespace
from kvtier._engines.faults import FaultLog
from kvtier.vllm.keys import RequestKeys
from kvtier.vllm.startup import VllmSettings

_THREADS = 4
_BRIEF_WAIT_SECONDS = 0.005  # Most answers come within it, and then cost no engine step.
_RENEW_AFTER_SECONDS = 10


@dataclass(frozen=True)
class Answer:
    lease: Lease | None
    stored: int
    """How many positions from the prompt's start need no saving."""


@dataclass(frozen=True)
class Lookup:
    have: int
    started: float
    future: Future[Answer | None]
    """None for a request that must do without the cache."""

    def is_outdated(self, have: int) -> bool:
        """A request can wait for blocks for longer than a lease lasts, and lose its local hit."""
        age = time.monotonic() - self.started
        return self.future.done() and (have < self.have or age > _RENEW_AFTER_SECONDS)


class Lookups:
    def __init__(
        self, client: Client, settings: VllmSettings, gpus: Sequence[str], faults: FaultLog
    ) -> None:
        """`gpus` has each shard's, since a GPU tier is of use only to the rank on that GPU."""
        self._client = client
        self._settings = settings
        self._gpus = gpus
        self._faults = faults
        self._threads = ThreadPoolExecutor(_THREADS, "kvtier-lookup")

    def start(
        self, space: Namespace, request_id: bytes, keys: RequestKeys, length: int, have: int
    ) -> Lookup:
        future = self._threads.submit(self._ask, space, request_id, keys, length, have)
        lookup = Lookup(have, time.monotonic(), future)
        wait([future], _BRIEF_WAIT_SECONDS)
        return lookup

    def has_timed_out(self, lookup: Lookup) -> bool:
        """Counts the wait for a thread too."""
        if time.monotonic() - lookup.started < self._settings.lookup_timeout:
            return False
        lookup.future.cancel()
        self._faults.note("lookup", f"no answer within {self._settings.lookup_timeout} s")
        return True

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _ask(
        self, space: Namespace, request_id: bytes, source: RequestKeys, length: int, have: int
    ) -> Answer | None:
        source.read_inputs()
        keys, timeout = source.first(length), self._settings.lookup_timeout
        have = min(have, len(keys))
        if not keys:
            return Answer(None, 0)
        source.last_looked_up = keys[-1]
        lease = self._client.acquire(
            space,
            keys,
            have=have,
            request_id=request_id,
            lease_seconds=2 * _RENEW_AFTER_SECONDS + self._settings.transfer_timeout,
            devices=self._gpus,
            timeout=timeout,
        )
        if lease.error:
            self._faults.note("lookup", lease.error)
            return None
        # vLLM's own cache can hold a head that the daemon has lost or never had.
        head = self._client.probe(space, keys[:have], timeout=timeout).length if have else 0
        return Answer(lease, lease.length if head == have else head)
