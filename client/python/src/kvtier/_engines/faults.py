"""Logs cache faults without flooding: a hung daemon causes one for every request."""

import logging
import time

from kvtier.errors import CacheError
from kvtier.results import Miss, MissReason

_QUIET_SECONDS = 30
_MOST_DRIFT_WARNINGS = 8


class FaultLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until: dict[str, float] = {}
        self._drifts: set[tuple[str, ...]] = set()

    def note(self, action: str, reason: object) -> None:
        """`reason` must hold no key, token or other trace of a prompt."""
        if not (isinstance(reason, CacheError) and reason.is_logged):
            self.warn(f"a {action} failed, which costs only time", reason)

    def note_miss(self, miss: Miss) -> None:
        """Warns once of each way in which this engine differs from one whose KV it could use."""
        fields = miss.differing_fields
        if miss.reason != MissReason.OTHER_NAMESPACE or fields in self._drifts:
            return
        if len(self._drifts) < _MOST_DRIFT_WARNINGS:
            self._drifts.add(fields)
            self._log.warning(
                "kvtier: a prompt missed although it is stored for this model, because the engine "
                "that stored it differs in %s; engines share KV only if they are set up alike",
                ", ".join(map(repr, fields)) or "a field that its release did not record",
            )

    def warn(self, effect: str, reason: object) -> None:
        """Each `effect` has a quiet time of its own, so it must be one of a few fixed texts."""
        now = time.monotonic()
        if now >= self._quiet_until.get(effect, now):
            self._quiet_until[effect] = now + _QUIET_SECONDS
            self._log.warning("kvtier: %s: %s", effect, reason)
