"""What the cache did for one request, and why it did no more."""

from dataclasses import dataclass, field

from kvtier.results import NO_MISS, Miss, Tier


class Uncacheable(Exception):
    """Says why KV is computed as usual, and what the user can do. It never reaches the user."""


@dataclass
class Usage:
    """What the cache did for one request."""

    prompt_tokens: int = 0
    live_tokens: int = 0
    """The start of the prompt that was still in llama.cpp's own context."""
    restored_tokens: int = 0
    """The tokens after those that kvtier supplied. The rest of the prompt was computed."""
    published_tokens: int = 0
    """Newly stored tokens, prompt and answer. It is final after `PrefixCache.flush`."""
    hit_tokens_by_tier: dict[Tier, int] = field(default_factory=dict)
    """Where the lookup found the prefix."""
    reasons: list[str] = field(default_factory=list)
    """Why less was restored or published than could have been. A plain miss has none."""
    import_seconds: float = 0
    prefill_seconds: float = 0
    export_seconds: float = 0
    """What publishing cost the caller's thread, after the last token."""
    ttft_seconds: float | None = None
    miss: Miss = NO_MISS
    """Why the daemon had no more of the prompt."""
