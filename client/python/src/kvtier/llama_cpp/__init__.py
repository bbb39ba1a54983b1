"""kvtier for llama-cpp-python: `attach(llm)` turns it on. See docs/using/llama-cpp.md."""

from kvtier.llama_cpp._usage import Usage
from kvtier.llama_cpp.prefix_cache import PrefixCache, attach

__all__ = ["PrefixCache", "Usage", "attach"]
