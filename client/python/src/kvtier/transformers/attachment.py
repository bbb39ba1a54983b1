"""Puts kvtier behind a model's own `generate`.

A model that held its own replacement for `generate` would be part of a cycle, and `del model` would
not free its weights. So the model's class gets a descriptor, which binds the replacement to an
attached model at each access, as Python binds a method. Other models get the inherited method.
"""

from __future__ import annotations

import functools
import logging
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from transformers import GenerationMixin

from kvtier.client import TRANSFER_SECONDS, Client
from kvtier.errors import CacheError
from kvtier.transformers._binding import Binding
from kvtier.transformers._call import Call
from kvtier.transformers._identity import Identifier, Passes
from kvtier.transformers._kept import Kept
from kvtier.transformers._request import Usage
from kvtier.transformers._support import UnsupportedError, base_model, check_generation
from kvtier.transformers._token_log import TokenLog
from kvtier.transformers._turn import Turn, may_gain

_log = logging.getLogger("kvtier")
_MOST_WARNINGS = 32
_attachments: weakref.WeakKeyDictionary[Any, Attachment] = weakref.WeakKeyDictionary()


def attach(
    model: Any,
    client: Client | None = None,
    *,
    tokens_per_segment: int = 256,
    tenant: str = "",
    weights: str = "",
    timeout: float = TRANSFER_SECONDS,
    gpu: int | None = None,
    keep_last: bool = True,
) -> Attachment:
    """From now on, `model.generate` restores and publishes KV. It replaces an earlier attachment.

    A call that cannot be cached runs as it would have without kvtier. `keep_last` holds the KV of
    the latest call in the model's memory until the next one. PrefixCache has the other options.
    """
    base = base_model(model)
    if not isinstance(base, GenerationMixin):
        raise TypeError(
            f"a {type(model).__name__} has no `generate`; pass a model from AutoModelForCausalLM, "
            "or the `model` of a pipeline"
        )
    identifier = Identifier(base, tokens_per_segment, tenant, weights, Passes.ANY)
    detach(base)
    return Attachment(Binding(identifier, client, timeout, gpu, keeps_room=keep_last), keep_last)


def detach(model: Any) -> None:
    """Gives the model its own `generate` back, if it is attached."""
    if attachment := _attachments.get(base_model(model)):
        attachment.detach()


def _inherited_generate(model: Any) -> Any:
    return super(type(model), model).generate


@functools.wraps(GenerationMixin.generate)
def _attached_generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    plain, attachment = _inherited_generate(model), _attachments.get(model)
    return attachment._generate(plain, args, kwargs) if attachment else plain(*args, **kwargs)


class _GenerateDescriptor:
    def __init__(self, owner: type[Any]) -> None:
        self._owner = owner

    def __get__(self, model: Any, owner: type[Any] | None = None) -> Any:
        if type(model) is self._owner and model in _attachments:
            return types.MethodType(_attached_generate, model)
        parents: Any = super(self._owner, owner if model is None else model)
        return parents.generate


class Attachment:
    """Thread-safe. It does not keep the model alive. A `with` block detaches at its end."""

    def __init__(self, binding: Binding, keep_last: bool) -> None:
        self.usage = Usage(0)
        """Of the call that ended last."""
        self._binding: Binding | None = binding
        self._keep_last = keep_last
        self._kept: dict[None, Kept] = {}  # `pop` gives it to one thread only.
        self._warned: set[str] = set()
        model, kept = binding.model, self._kept
        self._model: Any = weakref.ref(model, lambda _: kept.clear())
        generate = model.generate
        if getattr(generate, "__func__", None) is _attached_generate:  # Saved and put back.
            generate = _inherited_generate(model)
        try:
            check_generation(model, generate)
            binding.prepare()
        except (UnsupportedError, torch.cuda.OutOfMemoryError) as error:
            self.usage.reasons.append(str(error))
            self._warn(str(error))
        # Undoing a patch of the class can leave the inherited function in it.
        if vars(type(model)).get("generate") in (None, GenerationMixin.generate):
            type(model).generate = _GenerateDescriptor(type(model))
        _attachments[model] = self

    def __enter__(self) -> Attachment:
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def detach(self) -> None:
        """Whoever has wrapped or stored this `generate` gets plain generation from now on."""
        binding, self._binding = self._binding, None
        self._kept.clear()
        if (model := self._model()) is not None and _attachments.get(model) is self:
            del _attachments[model]
        if binding:
            binding.close()

    def _generate(
        self, plain: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        usage = Usage(0)
        turn = self._begin(plain, args, kwargs, usage)
        output = turn.generate(plain) if turn else plain(*args, **kwargs)
        if turn and (kept := turn.finish(self._keep_last)) and self._binding:
            self._kept[None] = kept
        if usage.reasons and not (turn and usage.reasons[0] in turn.logged_reasons):
            self._warn(usage.reasons[0])
        self.usage = usage
        return output

    def _warn(self, reason: str) -> None:
        if reason not in self._warned and len(self._warned) < _MOST_WARNINGS:
            self._warned.add(reason)
            _log.warning("kvtier: generate works, but with less caching or none: %s", reason)

    def _begin(
        self, plain: object, args: Sequence[Any], kwargs: Mapping[str, Any], usage: Usage
    ) -> Turn | None:
        # Taken in any case, so that its memory is free while the model runs.
        binding, kept = self._binding, self._kept.pop(None, None)
        criteria = kwargs.get("stopping_criteria") or ()
        # A PrefixCache's call has its own salt, and its own promise about rounding.
        if not binding or any(isinstance(each, TokenLog) for each in criteria):
            return None
        model = binding.model
        try:
            call = Call(model, args, kwargs)
            usage.prompt_tokens = call.prompt_tokens
            on_cpu = model.device.type == "cpu"
            if not may_gain(call, binding.identifier.step, kept, on_cpu):
                binding.count_misses(len(row.tokens) for row in call.rows)
                return None
            check_generation(model, plain, call.padded)
            if not (obstacle := binding.obstacle()):
                return Turn(binding, call, kept, usage)
            usage.reasons.append(str(obstacle))
            if isinstance(obstacle, CacheError):  # The client has logged that the daemon is away.
                self._warned.add(str(obstacle))
        except (UnsupportedError, torch.cuda.OutOfMemoryError) as error:
            usage.reasons.append(str(error))
        return None
