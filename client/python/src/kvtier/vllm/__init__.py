"""kvtier's KV connector for vLLM; docs/using/vllm.md has the flag that loads it."""

from kvtier.vllm.connector import KvtierConnector

__all__ = ["KvtierConnector"]
