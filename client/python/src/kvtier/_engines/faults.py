"""Logs cache faults without flooding: a hung daemon causes one for every request."""

import logging
import time

_QUIET_SECONDS = 30


class FaultLog:
    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._quiet_until: dict[str, float] = {}

    def note(self, action: str, reason: object) -> None:
        """`reason` must hold no key, token or other trace of a prompt."""
        self.warn(f"a {action} failed, which costs only time", reason)

    def warn(self, effect: str, reason: object) -> None:
        """Each `effect` has a quiet time of its own, so it must be one of a few fixed texts."""
        now = time.monotonic()
        if now >= self._quiet_until.get(effect, now):
            self._quiet_until[effect] = now + _QUIET_SECONDS
            self._log.warning("kvtier: %s: %s", effect, reason)
