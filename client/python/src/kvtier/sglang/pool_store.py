"""Keeps one host pool's pages in one namespace, a segment for each page."""

import collections
import hashlib
from collections.abc import Sequence
from dataclasses import replace

import torch

from kvtier import Client, HitRule, Namespace, Outcome
from kvtier._engines.faults import FaultLog
from kvtier._engines.settings import Settings
from kvtier.sglang.identity import is_drift
from kvtier.sglang.page_copier import PageCopier

_PRESENT = (Outcome.STORED, Outcome.DUPLICATE, Outcome.BEING_PUBLISHED)
_REMEMBERED_LOOKUPS = 64


class PoolStore:
    """Thread-safe. `parent` is the key before the first one, as a list that is empty if unknown."""

    def __init__(
        self,
        client: Client,
        space: Namespace,
        copier: PageCopier,
        settings: Settings,
        faults: FaultLog,
    ) -> None:
        self.space = space
        self._client = client
        self._copier = copier
        self._settings = settings
        self._faults = faults
        self._lookups: collections.deque[tuple[frozenset[str], bytes]] = collections.deque(
            maxlen=_REMEMBERED_LOOKUPS
        )

    def for_weights(self, weights: str) -> "PoolStore":
        space = Namespace(replace(self.space.spec, weights=weights))
        return PoolStore(self._client, space, self._copier, self._settings, self._faults)

    @property
    def pool(self) -> object:
        return self._copier.pages.pool

    @property
    def needs_every_page(self) -> bool:
        return self.space.spec.groups[0].rule == HitRule.EVERY_SEGMENT

    def look_up(
        self, keys: Sequence[str], parent: Sequence[str], tail_tokens: int, request_id: bytes
    ) -> int:
        """As `probe`, but the daemon counts the request, a miss too, and may decline the hit.

        SGLang never says when it drops a hit, so the lease ends at once.
        """
        with self._client.acquire(
            self.space,
            _chain(parent, keys),
            have=len(parent),
            tail_tokens=tail_tokens,
            request_id=request_id,
            timeout=self._settings.lookup_timeout,
        ) as lease:
            length = lease.length - len(parent)
        if is_drift(lease.miss.differing_fields):
            self._faults.note_miss(lease.miss)
        if lease.error:
            self._faults.note("lookup", lease.error)
        if length:
            self._lookups.appendleft((frozenset(keys[:length]), request_id))
        return length

    def probe_or_fetch(self, keys: Sequence[str], request_id: bytes) -> int:
        """As `probe`, but what this node lacks may come from a shared store.

        Only an Acquire asks that store. The daemon does not count one that repeats the id of a
        `look_up`, even in another pool.
        """
        if (length := self.probe(keys)) == len(keys):
            return length
        with self._client.acquire(
            self.space,
            _chain([], keys),
            request_id=request_id,
            timeout=self._settings.lookup_timeout,
        ) as lease:
            if lease.error:
                self._faults.note("lookup", lease.error)
            return max(length, lease.length)

    def probe(self, keys: Sequence[str]) -> int:
        """The longest length at which this pool can be restored."""
        hit = self._client.probe(
            self.space, _chain([], keys), timeout=self._settings.lookup_timeout
        )
        if hit.error:
            self._faults.note("lookup", hit.error)
        return hit.length

    def restore(self, keys: Sequence[str], indices: torch.Tensor) -> int:
        """How many of the first pages are in place. The others hold unspecified bytes."""
        self._copier.pages.check(indices, len(keys))
        chain, page_size = _chain([], keys), self._copier.pages.page_size
        # The daemon leases one window at most, and counts calls with one id as one request.
        step = (
            len(keys) if self.needs_every_page else self.space.spec.groups[0].window_segments or 1
        )
        request_id = next((id for hit, id in self._lookups.copy() if keys[0] in hit), b"")
        done = 0
        while done < len(keys):
            end = min(done + step, len(keys))
            with self._client.acquire(
                self.space,
                chain[:end],
                have=done,
                request_id=request_id,
                lease_seconds=2 * self._settings.transfer_timeout,
                timeout=self._settings.lookup_timeout,
            ) as lease:
                slots = indices[done * page_size : lease.length * page_size]
                result = self._copier.restore(lease, done, slots)
            if not result.complete:
                self._faults.note("load", result.error or result.shortfall.name.lower())
            done = result.valid_length
            if done < end:
                break
        return done

    def store(
        self, keys: Sequence[str], indices: torch.Tensor, parent: Sequence[str]
    ) -> list[bool]:
        """Whether the daemon has each page, from now or from before."""
        self._copier.pages.check(indices, len(keys))
        known = self.probe(keys) if self.needs_every_page else 0  # Spares their copy to staging.
        slots = indices[known * self._copier.pages.page_size :]
        result = self._copier.store(self.space, _chain(parent, keys), len(parent) + known, slots)
        if result.error:
            self._faults.note("save", result.error)
        return [True] * known + [outcome in _PRESENT for outcome in result.outcomes]


def _chain(parent: Sequence[str], keys: Sequence[str]) -> list[bytes]:
    """Hashed, because SGLang promises only that a key is a string."""
    return [hashlib.sha256(key.encode()).digest() for key in (*parent, *keys)]
