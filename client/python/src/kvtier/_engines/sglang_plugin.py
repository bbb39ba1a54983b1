"""SGLang runs this as it starts. It allocates its host pools before it imports a storage backend.

With "allocator": "shm", SGLang puts each pool in a memfd, but in one that cannot be sealed. The
daemon maps only memory that is sealed against shrinking, so kvtier supplies that memfd instead.
"""

import importlib
import math
import os
from collections.abc import Callable
from typing import Any

from kvtier._engines.hooks import wrap
from kvtier.memory import SharedMemory


def register() -> None:
    try:
        allocators = importlib.import_module("sglang.srt.mem_cache.storage.mmap")
    except ImportError:  # Any release of SGLang can be installed beside kvtier.
        return
    if hasattr(allocators, "alloc_shm"):
        wrap(allocators, "alloc_shm", _allocate_sealed)


def _allocate_sealed(allocate: Callable[..., Any], dims: tuple[int, ...], dtype: Any) -> Any:
    """Returns the tensor, a descriptor that SGLang closes, and the owner of the mapping."""
    import torch
    from sglang.srt.runtime_context import get_memory

    if "kvtier.sglang" not in (get_memory().hicache_storage_backend_extra_config or ""):
        return allocate(dims, dtype)
    memory = SharedMemory(math.prod(dims) * dtype.itemsize)
    return torch.from_numpy(memory.bytes).view(dtype).view(dims), os.dup(memory.fileno()), memory
