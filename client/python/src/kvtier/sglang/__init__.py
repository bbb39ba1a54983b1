"""kvtier's HiCache storage backend for SGLang; docs/using/sglang.md has the flags that load it."""

from kvtier.sglang.backend import KvtierStorage

__all__ = ["KvtierStorage"]
