"""Stands in for a model's forward pass over vLLM's real paged tensors.

Each token's KV is a function of the whole prefix, the layer and the rank. Like attention, a step
reads back all that its tokens depend on; unlike attention, it fails on one wrong byte.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

BLOCK = 16


def attention_spec(**changes):
    fields = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16}
    return AttentionSpec(**{**fields, **changes})


def full(**changes):
    return FullAttentionManager.layer_config(attention_spec(**changes))


def sliding(window, **changes):
    return SlidingWindowManager.layer_config(attention_spec(**changes), sliding_window=window)


def chunked(size):
    return ChunkedLocalAttentionManager.layer_config(attention_spec(), attention_chunk_size=size)


def mla():
    spec = MLAAttentionSpec(
        block_size=BLOCK, num_kv_heads=1, head_size=32, dtype=torch.bfloat16, max_tp_shards=1
    )
    return FullAttentionManager.layer_config(spec)


def mamba(enable_prefix_caching=True):
    spec = MambaSpec(
        block_size=BLOCK,
        shapes=((3, 16), (8, 16)),
        dtypes=(torch.bfloat16, torch.float32),
        page_size_padded=attention_spec().page_size_bytes,
    )
    return MambaManager.layer_config(spec, enable_prefix_caching=enable_prefix_caching)


class Sequence:
    """One request's tokens, as a digest of each prefix."""

    def __init__(self, request, weights):
        lora = request.lora_request
        adapter = lora and (Path(lora.lora_path) / "adapter_model.safetensors").read_text()
        self.digests = [zlib.crc32(f"{weights} {adapter}".encode())]
        media = {each.mm_position.offset: each.identifier for each in request.mm_features}
        for offset, token in enumerate(request.prompt_token_ids):
            self._append(f"{token} {media.get(offset)}" if offset in media else token)
        self.evaluated = 0

    def __len__(self):
        return len(self.digests) - 1

    def sample(self):
        self._append(token := self.digests[-1] % 1000)
        return token

    def kv(self, start, end, owner, shape):
        """Bytes of the shape [tokens, *shape]."""
        factors = np.random.default_rng(zlib.crc32(owner.encode())).integers(2**32, size=shape)
        digests = np.array(self.digests[start + 1 : end + 1], np.uint64)
        mixed = np.multiply.outer(digests, factors.astype(np.uint64)) >> np.uint64(24)
        return torch.from_numpy(mixed.astype(np.uint8))

    def _append(self, token):
        self.digests.append(zlib.crc32(f"{token}".encode(), self.digests[-1]))


def forward(sequence, start, end, owner, group, tensor, table, block_count):
    """Checks what the tokens from `start` to `end` read of one layer, and writes their KV."""
    pages = tensor.view(torch.uint8).unflatten(0, (block_count, -1))
    size, params = group.block_size, group.manager_config.params
    if group.manager_cls is MambaManager:
        if start:
            state = sequence.kv(start - 1, start, owner, pages.shape[1:])[0]
            assert torch.equal(pages[table[(start - 1) // size]], state), f"wrong state in {owner}"
        pages[table[(end - 1) // size]] = sequence.kv(end - 1, end, owner, pages.shape[1:])[0]
        return

    def cells(first, last):
        tokens, kernel_size = torch.arange(first, last), pages.shape[3]
        blocks = torch.tensor(table)[tokens // size]
        return blocks, tokens % size // kernel_size, slice(None), tokens % kernel_size

    first = 0
    if group.manager_cls is SlidingWindowManager:
        first = max(0, start - params.sliding_window + 1)
    elif group.manager_cls is ChunkedLocalAttentionManager:
        first = start - start % params.attention_chunk_size
    shape = pages.shape[2], pages.shape[4]
    expected = sequence.kv(first, start, owner, shape)
    assert torch.equal(pages[cells(first, start)], expected), f"wrong KV in {owner}"
    pages[cells(start, end)] = sequence.kv(start, end, owner, shape)
