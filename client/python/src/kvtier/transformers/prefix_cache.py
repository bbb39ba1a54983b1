"""Restores a prompt's prefix into a DynamicCache, and prefills and publishes the rest.

The length of a forward pass changes how it rounds. A reproducible cache computes one segment to a
pass, so a restored segment has the very bits that this run would have computed. That leaves a GPU
mostly idle, so there the default is long passes. Either way the tokens after the last whole segment
are left to `generate`, so that a repeated prompt ends with the same pass as it did the first time.
"""

from __future__ import annotations

import time
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from kvtier.client import TRANSFER_SECONDS, Client
from kvtier.keys import hash_tokens
from kvtier.transformers._binding import Binding
from kvtier.transformers._call import copies
from kvtier.transformers._identity import Identifier, Passes
from kvtier.transformers._kv import snapshot
from kvtier.transformers._request import Request, Usage
from kvtier.transformers._span import Span
from kvtier.transformers._support import check_options, check_prompt
from kvtier.transformers._token_log import TokenLog

# So much is computed and then published at a time. It bounds the KV that waits to be published, and
# the attention mask that a pass needs when the cache is not empty.
_RUN_TOKENS = 4096


class Prefill(NamedTuple):
    cache: DynamicCache
    """Has the prompt's whole segments, but never its last token."""
    usage: Usage


class Generation(NamedTuple):
    output: Any
    """What the model's own `generate` returns."""
    usage: Usage


class PrefixCache:
    """Serves one prompt at a time. A cache fault never raises: it means more is computed.

    Raises UnsupportedError for a model or a request that it could not restore exactly.
    """

    def __init__(
        self,
        model: Any,
        client: Client | None = None,
        *,
        tokens_per_segment: int = 256,
        tenant: str = "",
        weights: str = "",
        timeout: float = TRANSFER_SECONDS,
        reproducible: bool | None = None,
        gpu: int | None = None,
    ) -> None:
        """`weights` vouches for every tensor, adapters' included, and for any hooks.

        `timeout` is for each transfer. `reproducible` prefills one segment to a pass, which is the
        default unless the model is on a GPU. `gpu` is the index of the GPU that holds the device
        region, by default the model's.
        """
        self._model = model
        self._step = tokens_per_segment
        self._reproducible = model.device.type != "cuda" if reproducible is None else reproducible
        passes = Passes.SEGMENTS if self._reproducible else Passes.LONG
        identifier = Identifier(model, tokens_per_segment, tenant, weights, passes)
        self._binding = Binding(identifier, client, timeout, gpu)
        self._binding.prepare()

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._binding.close()

    def prefill(self, input_ids: torch.Tensor, *, salt: str | bytes = b"") -> Prefill:
        """For a decoding loop of your own. Prompts share KV only if their `salt` is equal."""
        check_prompt(input_ids, None)
        return self._prefill(input_ids, salt)[0]

    def generate(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *,
        salt: str | bytes = b"",
        **options: Any,
    ) -> Generation:
        """`prefill`, and then the model's `generate` with these options."""
        started = time.perf_counter()
        check_prompt(input_ids, attention_mask)
        check_options(self._model, options)
        (cache, usage), request = self._prefill(input_ids, salt)
        if (batch := copies(self._model, options)) > 1:
            cache.batch_repeat_interleave(batch)

        log = TokenLog()
        input_ids = input_ids.to(self._model.device)
        output = self._model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            **{request.kv.cache_argument: cache},
            **log.added_to(options),
        )
        request.report_decode(started, log.times)
        return Generation(output, usage)

    @torch.no_grad()
    def _prefill(self, input_ids: torch.Tensor, salt: str | bytes) -> tuple[Prefill, Request]:
        keys = hash_tokens(input_ids[0].cpu(), self._step, salt=salt)
        usage, obstacle = Usage(input_ids.shape[1]), self._binding.obstacle()
        request = self._binding.begin(
            usage, read_weights=bool(keys) and not obstacle, obstacle=obstacle
        )
        cache = request.kv.new_cache()
        length = self._restore(request, keys, cache)

        run = max(1, _RUN_TOKENS // self._step)
        if length == 0 and not self._reproducible:
            run = max(run, len(keys))  # One pass without a mask, as transformers alone would do.
        for first in range(length, len(keys), run):
            positions = range(first, min(first + run, len(keys)))
            cache = self._compute(cache, input_ids, keys, positions, request)

        request.report_prefill(length * self._step, (len(keys) - length) * self._step)
        self._binding.end(request)
        return Prefill(cache, usage), request

    def _restore(self, request: Request, keys: list[bytes], cache: DynamicCache) -> int:
        """Returns how many segments the cache then stands for."""
        if not (lease := request.acquire(keys, request.usage.prompt_tokens)):
            return 0
        with lease:
            span = request.restore(lease, lease.length)
        if not span:
            return 0
        request.usage.restored_tokens = min(span.end, request.usage.prompt_tokens - 1)
        request.kv.adopt(span.until(request.usage.restored_tokens), cache)
        return span.end // self._step

    def _compute(
        self,
        cache: DynamicCache,
        input_ids: torch.Tensor,
        keys: list[bytes],
        positions: range,
        request: Request,
    ) -> DynamicCache:
        """Prefills and publishes these segments, and returns the extended cache."""
        start, end = positions.start * self._step, positions.stop * self._step
        before = snapshot(cache) if end == input_ids.shape[1] else None
        pass_tokens = self._step if self._reproducible else end - start
        started = time.perf_counter()
        added = request.kv.forward(cache, input_ids[:, start:end], pass_tokens, request.switches)
        request.usage.prefill_seconds += time.perf_counter() - started
        # A trainer's thread may have updated the weights meanwhile.
        if request.publishing and (request.switches.moved or not self._binding.confirm(request)):
            request.give_up("the model changed during the prefill")
        span = Span(added, end)
        request.publish(keys, span)
        if before is None:
            return cache
        for layer, pair in span.until(end - 1).states.items():  # As after a full hit.
            before.update(*pair, layer)
        return before
