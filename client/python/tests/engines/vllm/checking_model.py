"""Stands in for a model's forward pass over vLLM's real paged tensors.

Each token's KV is a function of the whole prefix, the layer and the rank. Like attention, a step
reads back all that its tokens depend on; unlike attention, it fails on one wrong byte.
"""

import zlib
from pathlib import Path

import numpy as np
import torch
from layers import policy_of, spec_of
from vllm.v1.kv_cache_interface import MambaSpec


class Sequence:
    """One request's tokens, as a digest of each prefix."""

    def __init__(self, request, weights):
        lora = request.lora_request
        adapter = lora and (Path(lora.lora_path) / "adapter_model.safetensors").read_text()
        self.digests = [zlib.crc32(f"{weights} {adapter}".encode())]
        media = {
            each.mm_position.offset: each.data and each.data.get_data()
            for each in request.mm_features
        }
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


def forward(sequence, start, end, owner, layer, tensor, table, block_count):
    """Checks what the tokens from `start` to `end` read of one layer, and writes their KV."""
    pages = tensor.view(torch.uint8).unflatten(0, (block_count, -1))
    size, policy = spec_of(layer).block_size, policy_of(layer)
    if isinstance(spec_of(layer), MambaSpec):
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
    if window := getattr(policy, "sliding_window", None):
        first = max(0, start - window + 1)
    elif chunk := getattr(policy, "attention_chunk_size", None):
        first = start - start % chunk
    shape = pages.shape[2], pages.shape[4]
    expected = sequence.kv(first, start, owner, shape)
    assert torch.equal(pages[cells(first, start)], expected), f"wrong KV in {owner}"
    pages[cells(start, end)] = sequence.kv(start, end, owner, shape)
