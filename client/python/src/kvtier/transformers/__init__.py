"""The adapter for Hugging Face transformers; docs/using/transformers.md is its manual."""

from kvtier.transformers._foreign_code import only_observes
from kvtier.transformers._request import Usage
from kvtier.transformers._support import UnsupportedError
from kvtier.transformers.attachment import Attachment, attach, detach
from kvtier.transformers.prefix_cache import Generation, Prefill, PrefixCache

__all__ = [
    "Attachment",
    "Generation",
    "Prefill",
    "PrefixCache",
    "UnsupportedError",
    "Usage",
    "attach",
    "detach",
    "only_observes",
]
