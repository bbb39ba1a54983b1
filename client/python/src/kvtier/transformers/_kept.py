"""The KV of the previous call, which the next turn of a chat continues without a restore."""

from typing import Any

import numpy as np
import torch

from kvtier.transformers._call import Tokens
from kvtier.transformers._request import Request
from kvtier.transformers._span import Span


class Kept:
    """Holds one row. With `copy` it shares no tensor with a cache that the caller could edit."""

    def __init__(self, request: Request, tokens: Tokens, span: Span, *, copy: bool) -> None:
        self.space = request.space
        self._kv = kv = request.kv
        self._tokens = tokens
        length = span.end // kv.step
        tail = span.since(lambda layer: kv.first_position(layer, length) * kv.step)
        self.span = tail.map(
            lambda layer, each: each.clone() if copy or kv.layers[layer].window else each, span.end
        )

    def shared_tokens(self, tokens: Tokens) -> int:
        """The length of the common prefix."""
        count = min(len(tokens), len(self._tokens))
        return int(np.append(tokens[:count] == self._tokens[:count], False).argmin())

    def vouches_for(self, cache: Any, tokens: Tokens) -> bool:
        """Whether a caller's cache holds exactly the KV that was computed for these tokens."""
        length = cache.get_seq_length()
        if self.shared_tokens(tokens) < length or not self._kv.covers(self.span, length):
            return False
        for index, pair in self._kv.visible(self.span.until(length)).items():
            layer = cache.layers[index]
            if layer.get_seq_length() != length or not all(
                (ours.device, ours.dtype) == (theirs.device, theirs.dtype)
                and torch.equal(ours, theirs)
                for ours, theirs in zip(pair, (layer.keys, layer.values), strict=True)
            ):
                return False
        return True
