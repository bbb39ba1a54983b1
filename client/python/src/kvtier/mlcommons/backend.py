"""The benchmark's StorageBackend interface on a kvtier client.

The benchmark counts a read that raises as a hit, ignores a write that raises, and never looks at
the bytes that it reads. So the back end checks each read against a checksum of what was written,
and keeps a tally of its own.
"""

import secrets
import threading
import time
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import xxhash

from kvtier.client import Client
from kvtier.keys import TOKEN_HASH_SCHEME, hash_tokens
from kvtier.namespace import NamespaceSpec
from kvtier.results import GAPS, Decline, Tier
from kvtier.segments import Segment

MODEL = "mlcommons-kv-cache"
"""The name for `kvtier clear`."""

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class IOTiming:
    """In seconds. The benchmark judges `device`, so that is all the time spent calling kvtier."""

    total: float
    device: float
    host: float


@dataclass
class Tally:
    writes: int = 0
    failed_writes: int = 0
    verified_reads: int = 0
    lost_reads: int = 0
    """Of entries that were written, and that kvtier did not return whole."""
    wrong_reads: int = 0
    """That returned other bytes than were written."""
    ram_read_bytes: int = 0
    ssd_read_bytes: int = 0
    first_fault: str = ""


class _Entry(NamedTuple):
    salt: bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    checksum: bytes


class KvtierBackend:
    """Stores each array as one chain of segments. Thread-safe.

    A segment never changes, so each write gets a new chain. A worker cannot remove segments either:
    `delete` and `clear` forget entries, and the daemon evicts their segments when it needs room.
    """

    def __init__(
        self, client: Client, *, segment_bytes: int = 8 << 20, timeout: float = 300
    ) -> None:
        if segment_bytes < 1:
            raise ValueError(f"segment_bytes is {segment_bytes}; it must be at least 1")
        self._client = client
        self._segment_bytes = segment_bytes
        self._timeout = timeout
        spec = NamespaceSpec(model=MODEL, tokens_per_segment=1, hash_scheme=TOKEN_HASH_SCHEME)
        self._space = client.open(spec)
        self._entries: dict[str, _Entry] = {}
        self._lock = threading.Lock()
        self._tally = Tally()

    @property
    def tally(self) -> Tally:
        with self._lock:
            return replace(self._tally)

    def write(self, key: str, data: Array) -> IOTiming:
        """Returns once the daemon has the bytes in RAM. Raises OSError if it took only some."""
        if data.dtype.hasobject:
            raise ValueError(f"the array for {key!r} holds Python objects; pass numbers")
        started, salt = time.perf_counter(), secrets.token_bytes(16)
        flat = _bytes_of(np.ascontiguousarray(data))
        keys, segments = self._chain(salt, flat)
        prepared = time.perf_counter()
        result = self._client.store(self._space, keys, segments, timeout=self._timeout)
        timing = _timing(started, prepared)
        gap = next((each.name for each in result.outcomes if each in GAPS), None)
        if fault := result.error or gap:
            self.delete(key)
            raise OSError(self._fault("failed_writes", f"kvtier did not store {key!r}: {fault}"))
        # Only now, because the benchmark may read a key while another thread writes it again.
        self._entries[key] = _Entry(salt, data.shape, data.dtype, xxhash.xxh3_128_digest(flat.data))
        with self._lock:
            self._tally.writes += 1
        return timing

    def read(self, key: str) -> tuple[Array, IOTiming]:
        """Raises KeyError for an entry that is unknown or lost, and OSError for wrong bytes."""
        started, entry = time.perf_counter(), self._entries[key]
        data = np.empty(entry.shape, entry.dtype)
        flat = _bytes_of(data)
        keys, segments = self._chain(entry.salt, flat)
        prepared = time.perf_counter()
        ssd_bytes = self._restore(key, keys, segments) if keys else 0
        timing = _timing(started, prepared)
        if xxhash.xxh3_128_digest(flat.data) != entry.checksum:
            raise OSError(self._fault("wrong_reads", f"kvtier returned wrong bytes for {key!r}"))
        with self._lock:
            self._tally.verified_reads += 1
            self._tally.ssd_read_bytes += ssd_bytes
            self._tally.ram_read_bytes += len(flat) - ssd_bytes
        return data, timing

    def delete(self, key: str) -> None:
        self._entries.pop(key, None)

    def clear(self) -> None:
        self._entries.clear()

    def _chain(self, salt: bytes, flat: Array) -> tuple[list[bytes], list[Segment]]:
        starts = range(0, len(flat), self._segment_bytes)
        parts = (flat[start : start + self._segment_bytes] for start in starts)
        keys = hash_tokens(range(len(starts)), 1, salt=salt)
        return keys, [Segment(position, part) for position, part in enumerate(parts)]

    def _restore(self, key: str, keys: list[bytes], segments: list[Segment]) -> int:
        """Returns how many of the bytes were on the SSD only."""
        timeout = self._timeout
        with self._client.acquire(
            self._space, keys, lease_seconds=timeout, timeout=timeout
        ) as lease:
            fault: object = lease.error
            if lease.length == len(keys):
                result = self._client.restore(lease, segments, timeout=timeout)
                if result.complete:
                    tiers = (tier for tier, count in lease.hit.tiers for _ in range(count))
                    pairs = zip(tiers, segments, strict=True)
                    return sum(len(each.data) for tier, each in pairs if tier == Tier.SSD)
                fault = result.error or result.shortfall.name
        if not fault and lease.declined != Decline.NONE:
            fault = f"its policy declined ({lease.declined.name}); start it with --policy lru"
        fault = fault or f"it has {lease.length} of {len(keys)} segments; give it more ram or ssd"
        raise KeyError(self._fault("lost_reads", f"kvtier did not return {key!r}: {fault}"))

    def _fault(self, counter: str, message: str) -> str:
        with self._lock:
            setattr(self._tally, counter, getattr(self._tally, counter) + 1)
            self._tally.first_fault = self._tally.first_fault or message
        return message


def _bytes_of(contiguous: Array) -> Array:
    return contiguous.reshape(-1).view(np.uint8)


def _timing(started: float, prepared: float) -> IOTiming:
    ended = time.perf_counter()
    return IOTiming(ended - started, ended - prepared, prepared - started)
