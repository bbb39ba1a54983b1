"""The three things that end a transfer early: its deadline, a cancel, or losing the daemon."""

import time
from collections.abc import Callable

from kvtier._attachment import Attachment
from kvtier._channel import Canceller
from kvtier._deadline import Deadline
from kvtier.errors import CacheError, Code

CHECK_SECONDS = 0.02
"""How often a wait that nothing interrupts should call `Scope.check`."""
_SHORTEST_PAUSE = 20e-6
_LONGEST_PAUSE = 2e-3


class Scope:
    """One transfer's attachment, deadline and canceller."""

    def __init__(
        self, attachment: Attachment, deadline: Deadline, canceller: Canceller | None = None
    ) -> None:
        self.attachment = attachment
        self.deadline = deadline
        self.canceller = canceller or Canceller()

    def check(self, awaited: str) -> None:
        if self.canceller.cancelled:
            raise CacheError(Code.CANCELLED, "the transfer was cancelled")
        if self.attachment.closed:
            raise CacheError(Code.UNAVAILABLE, "the connection to the daemon has ended")
        if not self.deadline.left:
            raise CacheError(Code.DEADLINE_EXCEEDED, f"the time ran out waiting for {awaited}")

    def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Polls the GPU, since CUDA has no wait with a deadline. A pause adds at most an eighth."""
        started = time.monotonic()
        while not is_done():
            self.check("the GPU")
            waited = time.monotonic() - started
            time.sleep(min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE))
