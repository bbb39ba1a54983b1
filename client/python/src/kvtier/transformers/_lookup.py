"""Finds the longest start of a batch that need not be computed.

A cache is rectangular, so all rows resume at one column: the first at which some row runs out of
known KV. A row's KV comes from the previous call if that has as much as the daemon.
"""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from kvtier.keys import hash_tokens
from kvtier.leases import Lease
from kvtier.transformers._call import Call, Row
from kvtier.transformers._kept import Kept
from kvtier.transformers._request import Request
from kvtier.transformers._span import Span, stack

_LEAST_CPU_TOKENS = 32


def least_hit(call: Call, step: int, on_cpu: bool) -> int:
    """Fewer tokens would save less than the check of the weights and a masked pass cost."""
    return min(step, max(_LEAST_CPU_TOKENS, call.width // 8)) if on_cpu else step


class _Offer(NamedTuple):
    row: Row
    keys: list[bytes]
    request_id: bytes
    source: Span | Lease | None
    tokens: int


class Lookup(contextlib.ExitStack):
    """Holds its leases until its `with` block ends. The daemon counts a row once by `call_id`."""

    def __init__(
        self, request: Request, call: Call, call_id: bytes, kept: Kept | None, least: int
    ) -> None:
        super().__init__()
        self._request = request
        self._call = call
        self._least = least
        self._offers = [
            self._offer(row, b"%b %d" % (call_id, number), kept)
            for number, row in enumerate(call.rows)
        ]
        self._column = min(call.width - 1, *(each.row.start + each.tokens for each in self._offers))

    @property
    def is_hit(self) -> bool:
        padding = min(row.start for row in self._call.rows)
        return self._column - padding >= max(1, min(self._least, self._request.kv.step - 1))

    def restore(self) -> Span | None:
        """The batch's KV, with a row for each beam or sample. It leaves one column at least."""
        kv, rows, column = self._request.kv, self._call.rows, self._column
        spans = []
        for offer in self._offers:
            span = self._fetch(offer, column - offer.row.start)
            column = min(column, offer.row.start + (span.end if span else 0))
            spans.append(span)
        counts = [max(0, column - row.start) for row in rows]
        pairs = list(zip(spans, counts, strict=True))
        if not any(counts) or not all(span and kv.covers(span, n) for span, n in pairs if n):
            return None
        self._request.usage.restored_tokens = sum(counts)
        cut = [span.until(count) if span and count else None for span, count in pairs]
        return stack([span for span in cut for _ in range(self._call.copies)], column)

    def _offer(self, row: Row, request_id: bytes, kept: Kept | None) -> _Offer:
        request, step = self._request, self._request.kv.step
        keys = hash_tokens(row.tokens, step)
        shared = kept.shared_tokens(row.tokens) if kept else 0
        usable = min(shared, self._call.width - 1 - row.start)
        if kept and shared >= self._least and request.kv.covers(kept.span, usable):
            stored = request.stored(keys) * step
            if shared >= stored and request.space:  # The lookup may have met an invalidation.
                request.count_miss(len(row.tokens) - usable, request_id)
                return _Offer(row, keys, request_id, kept.span, usable)
        lease = self._acquire(row, keys, request_id)
        return _Offer(row, keys, request_id, lease, lease.length * step if lease else 0)

    def _acquire(self, row: Row, keys: list[bytes], request_id: bytes) -> Lease | None:
        lease = self._request.acquire(keys, len(row.tokens), request_id)
        return lease and self.enter_context(lease)

    def _fetch(self, offer: _Offer, tokens: int) -> Span | None:
        if tokens <= 0:
            return None
        if not isinstance(lease := offer.source, Lease):
            return lease
        length = -(-tokens // self._request.kv.step)
        # A lease has only the window at its own end.
        if length < lease.length and self._request.kv.leaves_out_head(lease.length):
            lease = self._acquire(offer.row, offer.keys[:length], offer.request_id)
        return self._request.restore(lease, min(length, lease.length)) if lease else None
