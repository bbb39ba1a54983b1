"""Deadlines on the monotonic clock."""

import time

_A_YEAR = 365 * 24 * 3600.0


class Deadline:
    def __init__(self, seconds: float) -> None:
        # Capped, because infinity overflows the timeouts of locks, sockets and gRPC.
        self._end = time.monotonic() + min(seconds, _A_YEAR)

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())


def clean_up() -> Deadline:
    """For calls that give something back, and whose failure leaves it to expire."""
    return Deadline(2)


def never() -> Deadline:
    return Deadline(_A_YEAR)
