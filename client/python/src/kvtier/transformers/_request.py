"""One call's dealings with the daemon."""

import itertools
import time
from dataclasses import dataclass, field
from typing import Any

from kvtier._engines.faults import FaultLog
from kvtier.client import LOOKUP_SECONDS, Client
from kvtier.errors import CacheError
from kvtier.leases import Lease
from kvtier.namespace import Namespace
from kvtier.report import RequestReport
from kvtier.results import GAPS, NO_MISS, Decline, Miss, MissReason, Outcome, Tier
from kvtier.transformers._identity import Identity
from kvtier.transformers._routes import Route
from kvtier.transformers._span import Span

_MOST_DECODE_EVENTS = 65536


@dataclass
class Usage:
    """What the cache did for one request. The counts of a batch are sums over its prompts."""

    prompt_tokens: int
    restored_tokens: int = 0
    published_tokens: int = 0
    hit_tokens_by_tier: dict[Tier, int] = field(default_factory=dict)
    """Where the lookup found the prefix. Empty if it came from the previous call."""
    reasons: list[str] = field(default_factory=list)
    """Why less was restored or published than could have been. A plain miss has none."""
    import_seconds: float = 0
    prefill_seconds: float = 0
    export_seconds: float = 0
    ttft_seconds: float | None = None
    check_seconds: float = 0
    """Spent on making sure that the weights have not changed."""
    miss: Miss = NO_MISS
    """Why the daemon had no more of the prompt. In a batch, of the first prompt that missed."""


class Request:
    """After one fault it leaves the daemon alone, so that a hung daemon costs one timeout."""

    def __init__(
        self, client: Client, route: Route, identity: Identity, usage: Usage, faults: FaultLog
    ) -> None:
        self.space: Namespace | None = None
        """None after a fault. The next request opens it anew, which an invalidation requires."""
        self.spec, self.kv, self.switches = identity
        self.usage = usage
        self.last_key = b""
        self.logged_reasons: list[str] = []
        """Those that the client has warned of."""
        self._client = client
        self._faults = faults
        self._route = route
        self._publishing = True

    @property
    def publishing(self) -> bool:
        return self.space is not None and self._publishing

    def open(self, earlier: Namespace | None) -> None:
        if earlier and earlier.spec is self.spec:
            self.space = earlier
            return
        space = self._client.open(self.spec, timeout=LOOKUP_SECONDS)
        if space.generation is None:
            self.give_up(
                space.error or self._client.check_daemon() or "the daemon did not answer in time"
            )
        else:
            self.space = space

    def stored(self, keys: list[bytes]) -> int:
        """How many of these segments a lookup would find."""
        if not self.space or not keys:
            return 0
        hit = self._client.probe(self.space, keys)
        if hit.error:
            self.give_up(hit.error)
        return hit.length

    def count_miss(self, tokens: int, request_id: bytes = b"") -> None:
        """For tokens that are computed without a lookup. It does not wait for the daemon."""
        if self.space:
            self._client.count_miss(self.space, tokens, request_id=request_id)

    def acquire(self, keys: list[bytes], tokens: int, request_id: bytes = b"") -> Lease | None:
        """`tokens` is the prompt's whole length. None for a miss. The caller ends the lease."""
        if not self.space or not keys:
            self.count_miss(tokens, request_id)
            return None
        tail = tokens - len(keys) * self.kv.step
        lease = self._client.acquire(self.space, keys, tail_tokens=tail, request_id=request_id)
        self._faults.note_miss(lease.miss)
        if self.usage.miss.reason == MissReason.NONE:
            self.usage.miss = lease.miss
        if lease.error:
            self.give_up(lease.error)
        if lease.declined != Decline.NONE:
            self.usage.reasons.append(f"the policy declined a restore: {lease.declined.name}")
        return lease if lease.is_hit else None

    def restore(self, lease: Lease, length: int) -> Span | None:
        """The lease's first `length` segments, or as many of them as are intact."""
        if not self.space:
            return None
        usage, started = self.usage, time.perf_counter()
        span, result = self._route.restore(lease, self.kv, length)
        usage.import_seconds += time.perf_counter() - started
        for tier, positions in lease.hit.tiers:
            tokens = usage.hit_tokens_by_tier.get(tier, 0)
            usage.hit_tokens_by_tier[tier] = tokens + positions * self.kv.step
        if result.error:
            self.give_up(result.error)
        elif not result.complete:
            usage.reasons.append(f"the restore ended early: {result.shortfall.name}")
        if result.valid_length >= length:
            return span
        # A window that ends earlier also starts earlier, at segments that were not in the lease.
        if result.valid_length == 0 or self.kv.leaves_out_head(length):
            return None
        return span.until(result.valid_length * self.kv.step)

    def publish(self, keys: list[bytes], span: Span, first: int = 0) -> None:
        """Stores the whole segments of one row, from position `first` on."""
        if not self.space or not self._publishing:
            return
        started, groups = time.perf_counter(), self.kv.by_group(span, first)
        result = self._route.store(self.space, keys, groups)
        self.usage.export_seconds += time.perf_counter() - started
        outcomes = iter(result.outcomes)
        for position in range(first, span.end // self.kv.step):
            count = sum(group.first <= position for group in groups)
            of_position = list(itertools.islice(outcomes, count))
            if Outcome.STORED in of_position and GAPS.isdisjoint(of_position):
                self.usage.published_tokens += self.kv.step
        if result.error:
            self.give_up(result.error)
        elif gap := next((each for each in result.outcomes if each in GAPS), None):
            self.usage.reasons.append(f"the publish ended early: {gap.name}")
            self._publishing = False

    def report_prefill(self, start: int, tokens: int) -> None:
        self._report(
            namespace=self.space,
            prefill_seconds=self.usage.prefill_seconds if tokens else None,
            prefill_tokens=tokens,
            prefill_start_tokens=start,
            import_seconds=self.usage.import_seconds or None,
            export_seconds=self.usage.export_seconds or None,
        )

    def report_decode(self, started: float, token_times: list[float]) -> None:
        self.usage.ttft_seconds = token_times[0] - started
        steps = [after - before for before, after in itertools.pairwise(token_times)]
        self._report(
            ttft_seconds=self.usage.ttft_seconds,
            tpot_seconds=sum(steps) / len(steps) if steps else None,
            decode_event_seconds=steps[:_MOST_DECODE_EVENTS],
            output_tokens=len(token_times),
            namespace=self.space,
            last_key=self.last_key,
        )

    def give_up(self, reason: CacheError | str) -> None:
        self.usage.reasons.append(str(reason))
        if isinstance(reason, CacheError) and reason.is_logged:
            self.logged_reasons.append(str(reason))
        self.space = None

    def _report(self, **fields: Any) -> None:
        if self.space and (error := self._client.report(RequestReport(**fields))):
            self.give_up(error)
