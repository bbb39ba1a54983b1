"""One context's dealings with the daemon. Publishes and reports run in the background, in order."""

import functools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from kvtier._arrays import Bytes
from kvtier._deadline import Deadline
from kvtier._engines.faults import FaultLog
from kvtier._engines.settings import Settings
from kvtier.client import Client
from kvtier.errors import CacheError, Code
from kvtier.leases import Lease
from kvtier.llama_cpp._usage import Uncacheable, Usage
from kvtier.memory import shared_array
from kvtier.namespace import Namespace, NamespaceSpec
from kvtier.regions import Placement, Region
from kvtier.report import RequestReport
from kvtier.results import GAPS, Decline, Outcome
from kvtier.segments import Segment

_BATCH_BYTES = 16 << 20
_HANDOVER_SECONDS = 0.05  # A daemon that is not held up takes a batch in a few milliseconds.
_MOST_WAITING_TASKS = 16  # Reports are dropped rather than queued for a daemon that hangs.

Export = Callable[[range, Bytes], None]
"""Fills one row for each of these segments."""

_log = logging.getLogger("kvtier")


class _Area(NamedTuple):
    """Memory that is shared with the daemon, with a row for each segment of a batch."""

    rows: Bytes
    region: Region


class Link:
    """After one fault a request leaves the daemon alone, so a hung daemon costs one timeout."""

    def __init__(self, spec: NamespaceSpec, segment_bytes: int, settings: Settings) -> None:
        self.spec = spec
        self._segment_bytes = segment_bytes
        self._batch = max(1, _BATCH_BYTES // segment_bytes)
        self._settings = settings
        self._client = Client(settings.runtime_dir)
        self._space: Namespace | None = None
        self._faults = FaultLog(_log)
        self._given_up: Usage | None = None
        self._free_areas: list[_Area] = []
        self._waiting: deque[threading.Thread] = deque()
        self._open(Usage())

    def count_miss(self, tokens: int) -> None:
        """For tokens that are computed without a lookup. It does not wait for the daemon."""
        if space := self._space:
            self._client.count_miss(space, tokens)

    def acquire(self, keys: list[bytes], have: int, usage: Usage) -> Lease | None:
        if not (space := self._open(usage)):
            return None
        lease = self._client.acquire(
            space,
            keys,
            have=have,
            tail_tokens=usage.prompt_tokens - len(keys) * self.spec.tokens_per_segment,
            lease_seconds=2 * self._settings.transfer_timeout,
            timeout=self._settings.lookup_timeout,
        )
        usage.miss = lease.miss
        self._faults.note_miss(lease.miss)
        if lease.error:
            self._give_up("lookup", lease.error, usage)
        if lease.declined != Decline.NONE:
            usage.reasons.append(f"the policy declined a restore: {lease.declined.name}")
        usage.hit_tokens_by_tier = {
            run.tier: lease.hit.positions_in(run.tier) * self.spec.tokens_per_segment
            for run in lease.hit.tiers
        }
        return lease if lease.is_hit else None

    def read(self, lease: Lease, positions: range, usage: Usage) -> Iterator[Bytes]:
        """Yields the segments in order, up to the first fault. Each is valid until the next."""
        deadline = Deadline(self._settings.transfer_timeout)
        rows = np.empty((min(self._batch, len(positions)), self._segment_bytes), np.uint8)
        for batch in self._batches(positions):
            targets = [Segment(*pair) for pair in zip(batch, rows, strict=False)]
            result = self._client.restore(lease, targets, timeout=deadline.left)
            yield from rows[: min(len(batch), max(0, result.valid_length - batch.start))]
            if result.error:
                return self._give_up("restore", result.error, usage)
            if not result.complete:
                return usage.reasons.append(f"the restore ended early: {result.shortfall.name}")

    def publish(self, keys: list[bytes], export: Export, usage: Usage) -> None:
        """Exports the segments that the daemon lacks, and waits only briefly for the last batch.

        The daemon copies from one shared area while `export` fills the other. Without that wait,
        the threads that hand the batch over would slow this process's next decode step.
        """
        if not (space := self._open(usage)):
            return
        hit = self._client.probe(space, keys, timeout=self._settings.lookup_timeout)
        if hit.error:
            return self._give_up("lookup", hit.error, usage)
        deadline = Deadline(self._settings.transfer_timeout)
        gaps: list[Outcome] = []

        def send(batch: range, area: _Area) -> None:
            if gaps:  # Nothing after a gap could be reached.
                return self._free_areas.append(area)
            places = [Placement(each, area.region, [row]) for row, each in enumerate(batch)]
            result = self._client.publish(space, keys, places, timeout=deadline.left).result()
            self._free_areas.append(area)
            usage.published_tokens += result.count(Outcome.STORED) * self.spec.tokens_per_segment
            gaps.extend(outcome for outcome in result.outcomes if outcome in GAPS)
            if result.error:
                self._give_up("publish", result.error, usage)
            elif gaps:
                usage.reasons.append(f"the publish ended early: {gaps[0].name}")

        for batch in self._batches(range(hit.length, len(keys))):
            self._wait(1)
            if gaps:
                return
            area = self._free_areas.pop() if self._free_areas else self._new_area()
            try:
                export(batch, area.rows[: len(batch)])
            except BaseException:
                self._free_areas.append(area)
                raise
            self._later(functools.partial(send, batch, area))
        if hit.length < len(keys):
            self._waiting[-1].join(_HANDOVER_SECONDS)

    def report(self, **fields: Any) -> None:
        space, timeout = self._space, self._settings.lookup_timeout
        self._waiting = deque(filter(threading.Thread.is_alive, self._waiting))
        if space and len(self._waiting) < _MOST_WAITING_TASKS:
            report = RequestReport(namespace=space, **fields)
            self._later(functools.partial(self._client.report, report, timeout))

    def flush(self) -> None:
        self._wait(0)

    def close(self) -> None:
        self.flush()
        self._client.close()

    def _new_area(self) -> _Area:
        try:
            rows = shared_array((self._batch, self._segment_bytes), np.uint8)
            timeout = self._settings.lookup_timeout
            return _Area(rows, self._client.register_paged([rows], timeout=timeout))
        except (CacheError, OSError) as error:
            raise Uncacheable(f"no memory can be shared with the daemon: {error}") from None

    def _open(self, usage: Usage) -> Namespace | None:
        if usage is self._given_up:
            return None
        if space := self._space:
            return space
        timeout = self._settings.lookup_timeout
        if not (error := self._client.check_daemon(timeout)):
            space = self._client.open(self.spec, timeout=timeout)
            if space.generation is not None:
                self._space = space
                return space
            error = space.error or CacheError(Code.DEADLINE_EXCEEDED, "the daemon did not answer")
        self._give_up("lookup", error, usage)
        return None

    def _give_up(self, action: str, error: CacheError, usage: Usage) -> None:
        usage.reasons.append(str(error))
        if error.code != Code.UNAVAILABLE:  # The client itself warns of a missing daemon.
            self._faults.note(action, error)
        # The next request opens the namespace anew, which an invalidation requires.
        self._space, self._given_up = None, usage

    def _batches(self, positions: range) -> Iterator[range]:
        return (positions[n : n + self._batch] for n in range(0, len(positions), self._batch))

    def _later(self, task: Callable[[], object]) -> None:
        """Not a daemon thread, so a program that ends right after an answer still stores it."""
        earlier = list(self._waiting)[-1:]

        def run() -> None:
            for thread in earlier:
                thread.join()
            task()

        thread = threading.Thread(target=run, name="kvtier", daemon=False)
        thread.start()
        self._waiting.append(thread)

    def _wait(self, most: int) -> None:
        """Until at most so many tasks are left. Each task has a deadline of its own."""
        while len(self._waiting) > most:
            self._waiting[0].join()
            self._waiting.popleft()
