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
        now = time.monotonic()
        if now >= self._quiet_until.get(action, now):
            self._quiet_until[action] = now + _QUIET_SECONDS
            self._log.warning("kvtier: a %s failed, which costs only time: %s", action, reason)
