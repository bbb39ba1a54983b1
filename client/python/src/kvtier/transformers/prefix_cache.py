"""Restores a prompt's prefix into a DynamicCache, and prefills and publishes the rest.

The length of a forward pass changes how it rounds. A reproducible cache computes one segment to a
pass, so a restored segment has the very bits that this run would have computed. That leaves a GPU
mostly idle, so there the default is long passes. Either way the tokens after the last whole segment
are left to `generate`, so that a repeated prompt ends with the same pass as it did the first time.
"""

from __future__ import annotations

import itertools
import logging
import time
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, StoppingCriteria, StoppingCriteriaList

from kvtier.client import TRANSFER_SECONDS, Client
from kvtier.errors import CacheError
from kvtier.keys import hash_tokens
from kvtier.namespace import Namespace
from kvtier.transformers._device_route import DeviceRoute
from kvtier.transformers._foreign_code import find_foreign_code
from kvtier.transformers._identity import Identifier, Identity
from kvtier.transformers._kv import ModelKv, finish_work, snapshot
from kvtier.transformers._request import Request, Usage
from kvtier.transformers._routes import HostRoute, Route
from kvtier.transformers._support import check_options, check_prompt, setting

_MOST_DECODE_EVENTS = 65536
# So much is computed and then published at a time. It bounds the KV that waits to be published, and
# the attention mask that a pass needs when the cache is not empty.
_RUN_TOKENS = 4096

_log = logging.getLogger("kvtier")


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
        if tokens_per_segment < 1:
            raise ValueError(f"tokens_per_segment is {tokens_per_segment}; it must be at least 1")
        self._model = model
        self._step = tokens_per_segment
        self._timeout = timeout
        self._gpu = gpu
        self._vouched_for = bool(weights)
        self._reproducible = model.device.type != "cuda" if reproducible is None else reproducible
        self._identifier = Identifier(
            model, tokens_per_segment, tenant, weights, self._reproducible
        )
        with torch.no_grad():
            kv = self._identifier.current().kv
        self._owns_client = client is None
        self._client = client or Client()
        self._space: Namespace | None = None
        self._route: tuple[object, Route] | None = None
        self._route_for(kv)  # Now, before torch's allocator has taken the GPU's free memory.

    def __enter__(self) -> PrefixCache:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._space = self._route = None
        if self._owns_client:
            self._client.close()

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
        (cache, usage), request, kv = self._prefill(input_ids, salt)
        copies = [
            setting(self._model, options, name, 1) for name in ("num_beams", "num_return_sequences")
        ]
        if (batch := max(count or 1 for count in copies)) > 1:
            cache.batch_repeat_interleave(batch)

        clock = _TokenClock()
        criteria = StoppingCriteriaList([*(options.pop("stopping_criteria", None) or ()), clock])
        input_ids = input_ids.to(self._model.device)
        output = self._model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            stopping_criteria=criteria,
            **{kv.cache_argument: cache},
            **options,
        )
        usage.ttft_seconds = clock.times[0] - started
        steps = [after - before for before, after in itertools.pairwise(clock.times)]
        request.report(
            ttft_seconds=usage.ttft_seconds,
            tpot_seconds=sum(steps) / len(steps) if steps else None,
            decode_event_seconds=steps[:_MOST_DECODE_EVENTS],
            output_tokens=len(clock.times),
        )
        return Generation(output, usage)

    @torch.no_grad()
    def _prefill(
        self, input_ids: torch.Tensor, salt: str | bytes
    ) -> tuple[Prefill, Request, ModelKv]:
        keys = hash_tokens(input_ids[0].cpu(), self._step, salt=salt)
        usage = Usage(input_ids.shape[1])
        obstacle = self._client.check_daemon() or self._foreign_code()
        spec, kv = identity = self._identifier.current(read_weights=bool(keys) and not obstacle)
        request = Request(self._client, self._route_for(kv), keys, usage)
        if obstacle:
            request.give_up(obstacle)
        else:
            request.open(spec, self._space)
        cache, length = request.restore(kv)

        run = max(1, _RUN_TOKENS // self._step)
        if length == 0 and not self._reproducible:
            run = max(run, len(keys))  # One pass without a mask, as transformers alone would do.
        for first in range(length, len(keys), run):
            positions = range(first, min(first + run, len(keys)))
            cache = self._compute(cache, input_ids, positions, identity, request)

        computed = (len(keys) - length) * self._step
        request.report(
            namespace=request.space,
            prefill_seconds=usage.prefill_seconds if computed else None,
            prefill_tokens=computed,
            prefill_start_tokens=length * self._step,
            import_seconds=usage.import_seconds or None,
            export_seconds=usage.export_seconds or None,
        )
        self._space = request.space
        return Prefill(cache, usage), request, kv

    def _foreign_code(self) -> str | None:
        found = None if self._vouched_for else find_foreign_code(self._model)
        return found and (
            f"{found} may change what the model computes; mark it with "
            "kvtier.transformers.only_observes, or name this variant with weights="
        )

    def _route_for(self, kv: ModelKv) -> Route:
        """The same one until the model moves or its segments change size."""
        device, position_bytes = self._model.device, sum(kv.segment_bytes)
        needs = (device, position_bytes)
        if self._route and self._route[0] == needs:
            return self._route[1]
        route: Route = HostRoute(self._client, self._timeout)
        on_gpu = device.type == "cuda"
        if on_gpu or self._gpu is not None:
            gpu = device.index if self._gpu is None else self._gpu
            try:
                route = DeviceRoute(self._client, self._timeout, gpu, position_bytes, on_gpu)
            except CacheError as error:
                _log.warning("kvtier copies KV through host tensors, which is slower: %s", error)
        self._route = (needs, route)
        return route

    def _compute(
        self,
        cache: DynamicCache,
        input_ids: torch.Tensor,
        positions: range,
        identity: Identity,
        request: Request,
    ) -> DynamicCache:
        """Prefills and publishes these segments, and returns the extended cache."""
        start, end = positions.start * self._step, positions.stop * self._step
        before = snapshot(cache) if end == input_ids.shape[1] else None
        pass_tokens = self._step if self._reproducible else end - start
        started = time.perf_counter()
        added = identity.kv.extend(cache, input_ids[:, start:end], pass_tokens)
        request.usage.prefill_seconds += time.perf_counter() - started
        # A trainer's thread may have updated the weights meanwhile.
        if request.publishing and self._identifier.current() is not identity:
            request.give_up("the model changed during the prefill")
        request.publish(identity.kv, added, positions.stop)
        if before is None:
            return cache
        for layer, (keys, values) in added.items():  # As after a full hit, one token is left over.
            before.update(keys[:, :, :-1], values[:, :, :-1], layer)
        return before


class _TokenClock(StoppingCriteria):
    """Notes when each token has been chosen. Unlike a streamer, it also works with beams."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        finish_work(input_ids.device)
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
