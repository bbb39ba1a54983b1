"""What only the worker knows about a request."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from kvtier.namespace import Namespace


class Hint(enum.IntEnum):
    """What a worker expects of a conversation. The daemon learns how far to trust it."""

    NONE = 0
    RETURNS_SOON = 1
    """Such as an agent that waits for a tool."""
    ENDED = 2


@dataclass(frozen=True, kw_only=True)
class RequestReport:
    """Leave out what was not measured."""

    ttft_seconds: float | None = None
    """Give it once for each request, along with `tpot_seconds` and `output_tokens`."""
    tpot_seconds: float | None = None
    """The mean time per output token after the first."""
    decode_event_seconds: Sequence[float] = ()
    output_tokens: int = 0
    prefill_seconds: float | None = None
    prefill_tokens: int = 0
    namespace: Namespace | None = None
    """With it, the prefill teaches the daemon's policy what one costs in this namespace."""
    prefill_start_tokens: int = 0
    """How many tokens the engine had when the prefill began."""
    export_seconds: float | None = None
    import_seconds: float | None = None
    last_key: bytes = b""
    """The last key of the request's prompt. With it and `namespace`, `output_tokens` and `hint`
    help the daemon's policy to predict whether the conversation will go on."""
    hint: Hint = Hint.NONE
