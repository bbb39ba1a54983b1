"""kvtier as the storage of the MLCommons KV-cache benchmark; see docs/reference/mlcommons.md."""

from kvtier.mlcommons.backend import IOTiming, KvtierBackend, Tally

__all__ = ["IOTiming", "KvtierBackend", "Tally"]
