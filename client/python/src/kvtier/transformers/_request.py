"""One prompt's dealings with the daemon."""

import time
from dataclasses import dataclass, field
from typing import Any

from transformers import DynamicCache

from kvtier.client import LOOKUP_SECONDS, Client
from kvtier.errors import CacheError
from kvtier.namespace import Namespace, NamespaceSpec
from kvtier.report import RequestReport
from kvtier.results import GAPS, Decline, Outcome, Tier
from kvtier.transformers._kv import ModelKv, States
from kvtier.transformers._routes import Route


@dataclass
class Usage:
    """What the cache did for one request."""

    prompt_tokens: int
    restored_tokens: int = 0
    published_tokens: int = 0
    hit_tokens_by_tier: dict[Tier, int] = field(default_factory=dict)
    """Where the lookup found the prefix."""
    reasons: list[str] = field(default_factory=list)
    """Why less was restored or published than could have been. A plain miss has none."""
    import_seconds: float = 0
    prefill_seconds: float = 0
    export_seconds: float = 0
    ttft_seconds: float | None = None


class Request:
    """After one fault it leaves the daemon alone, so that a hung daemon costs one timeout."""

    def __init__(self, client: Client, route: Route, keys: list[bytes], usage: Usage) -> None:
        self.space: Namespace | None = None
        """None after a fault. The next request opens it anew, which an invalidation requires."""
        self._client = client
        self._route = route
        self._keys = keys
        self.usage = usage
        self._publishing = True

    @property
    def publishing(self) -> bool:
        return self.space is not None and self._publishing

    def open(self, spec: NamespaceSpec, earlier: Namespace | None) -> None:
        if earlier and earlier.spec is spec:
            self.space = earlier
            return
        space = self._client.open(spec, timeout=LOOKUP_SECONDS)
        if space.generation is None:
            self.give_up(
                space.error or self._client.check_daemon() or "the daemon did not answer in time"
            )
        else:
            self.space = space

    def restore(self, kv: ModelKv) -> tuple[DynamicCache, int]:
        """Returns the cache and how many segments it stands for."""
        if not self.space or not self._keys:
            return kv.new_cache(), 0
        usage, step = self.usage, self.space.spec.tokens_per_segment
        with self._client.acquire(self.space, self._keys) as lease:
            if lease.error:
                self.give_up(lease.error)
            if lease.declined != Decline.NONE:
                usage.reasons.append(f"the policy declined a restore: {lease.declined.name}")
            if not lease.is_hit:
                return kv.new_cache(), 0
            started = time.perf_counter()
            states = kv.allocate(lease.length)
            result = self._route.restore(lease, kv.by_group(states, lease.length))
        usage.import_seconds = time.perf_counter() - started
        tiers = {run.tier for run in lease.hit.tiers}
        usage.hit_tokens_by_tier = {tier: lease.hit.positions_in(tier) * step for tier in tiers}
        if result.error:
            self.give_up(result.error)
        elif not result.complete:
            usage.reasons.append(f"the restore ended early: {result.shortfall.name}")
        length = result.valid_length
        # A window that ends earlier also starts earlier, at segments that were not in the lease.
        if length == 0 or (length < lease.length and kv.leaves_out_head(lease.length)):
            return kv.new_cache(), 0
        usage.restored_tokens = min(length * step, usage.prompt_tokens - 1)
        return kv.adopt(states, lease.length * step, usage.restored_tokens), length

    def publish(self, kv: ModelKv, states: States, length: int) -> None:
        """`states` are whole segments that end at position `length`."""
        if not self.space or not self._publishing:
            return
        started, step = time.perf_counter(), self.space.spec.tokens_per_segment
        result = self._route.store(self.space, self._keys, kv.by_group(states, length))
        self.usage.export_seconds += time.perf_counter() - started
        outcomes, groups = result.outcomes, len(kv.groups)
        for first in range(0, len(outcomes), groups):
            of_position = outcomes[first : first + groups]
            if Outcome.STORED in of_position and GAPS.isdisjoint(of_position):
                self.usage.published_tokens += step
        if result.error:
            self.give_up(result.error)
        elif gap := next((each for each in outcomes if each in GAPS), None):
            self.usage.reasons.append(f"the publish ended early: {gap.name}")
            self._publishing = False

    def report(self, **fields: Any) -> None:
        if self.space and (error := self._client.report(RequestReport(**fields))):
            self.give_up(error)

    def give_up(self, reason: CacheError | str) -> None:
        self.usage.reasons.append(str(reason))
        self.space = None
