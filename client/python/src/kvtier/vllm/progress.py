"""What the scheduler's half knows of one request."""

from dataclasses import dataclass

from vllm.v1.request import Request

from kvtier import Lease
from kvtier.vllm.keys import RequestKeys
from kvtier.vllm.lookups import Lookup

_FAILED_LOAD_MARK = "has_failed_kv_load"  # While it is set, vLLM 0.36 reads None as a miss.


@dataclass(slots=True)
class Progress:
    request: Request
    keys: RequestKeys
    daemon_id: bytes
    is_answered: bool = False
    """Until vLLM has had an answer, the request has no KV and this record can be made anew."""
    bypasses_cache: bool = False
    is_counted: bool = False
    """In the daemon's hit rate, if it is too short for a lookup."""
    lookup: Lookup | None = None
    """Until the request loads or runs."""
    lease: Lease | None = None
    local_tokens: int = 0
    loaded_tokens: int = 0
    saved: int = 0
    has_tried_load: bool = False
    """Until it runs. A request that comes back from a failed load must not try the same again."""
    has_yielded: bool = False
    is_running: bool = False

    def yields_after_failed_load(self) -> bool:
        """True once, when the lookup must give no answer.

        vLLM frees the request's blocks, but leaves it ahead of the requests that hold some. If it
        needs theirs, nothing ever runs again. A lookup without an answer moves it behind them.
        """
        yields, self.has_yielded = not self.has_yielded, True
        if hasattr(self.request, _FAILED_LOAD_MARK):
            setattr(self.request, _FAILED_LOAD_MARK, not yields)
        return yields

    def bypass_cache(self) -> None:
        self.bypasses_cache, self.lookup, self.lease = True, None, None
