"""The namespace of a loaded model, which follows the model as it changes."""

import enum
import weakref
from typing import Any, NamedTuple

import torch
import transformers

from kvtier.keys import TOKEN_HASH_SCHEME
from kvtier.namespace import NamespaceSpec
from kvtier.transformers._fingerprint import WeightsDigest, digest, read_settings
from kvtier.transformers._foreign_code import find_foreign_code
from kvtier.transformers._kv import ModelKv
from kvtier.transformers._support import (
    UnsupportedError,
    base_model,
    check_model,
    configs,
    refusing_on_failure,
    rope_parameters,
)
from kvtier.transformers._switches import Switches


class Passes(enum.Enum):
    """How the KV is computed. Each way rounds differently, so their segments must not mix."""

    SEGMENTS = "one segment to a pass"
    LONG = "whole segments in passes of any length"
    ANY = "any passes, batches and decode steps"


class Identity(NamedTuple):
    spec: NamespaceSpec
    kv: ModelKv
    switches: Switches


class Identifier:
    """Does not keep the model alive. Any failure to identify the model is an UnsupportedError."""

    def __init__(
        self, model: Any, tokens_per_segment: int, tenant: str, weights: str, passes: Passes
    ) -> None:
        if tokens_per_segment < 1:
            raise ValueError(f"tokens_per_segment is {tokens_per_segment}; it must be at least 1")
        self._model = weakref.ref(model)
        self.step = tokens_per_segment
        self._tenant = tenant
        self._passes = passes
        self._weights = weights
        self._digest = None if weights else WeightsDigest(model)
        self._last: tuple[tuple[object, ...], tuple[NamespaceSpec, ModelKv] | str] | None = None

    @property
    def model(self) -> Any:
        return self._model()

    @property
    def last_spec(self) -> NamespaceSpec | None:
        """What `current` last found, which may be outdated."""
        found = self._last and self._last[1]
        return found[0] if isinstance(found, tuple) else None

    @refusing_on_failure
    def foreign_code(self) -> str | None:
        found = find_foreign_code(self.model) if self._digest else None
        return found and (
            f"{found} may change what the model computes; mark it with "
            "kvtier.transformers.only_observes, or name this variant with weights="
        )

    @refusing_on_failure
    def weights_look_changed(self) -> bool:
        """A hint that reads no tensor. False proves nothing."""
        return self._digest is not None and self._digest.looks_changed()

    @refusing_on_failure
    def current(self, *, read_weights: bool = True) -> Identity:
        """It has the same `spec` object for as long as nothing that changes the KV has changed.

        Without `read_weights` it may name earlier weights, so restore and publish nothing under it.
        """
        model = self.model
        check_model(model)
        device = model.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        settings = read_settings(model)
        extras = {
            "settings": settings.digest,
            "torch": str(torch.__version__),
            "arithmetic": f"{device}, {model.dtype}, autocast {autocast}",
            "passes": self._passes.value,
        }
        # Such a change often comes with new weights, as when PEFT merges an adapter.
        if self._digest and (read_weights or not self._last or self._last[0][1] != extras):
            self._weights = self._digest.current()
        state = (self._weights, extras, model.device)
        if self._last is None or self._last[0] != state:
            try:
                self._last = (state, self._identify(self._weights, extras))
            except UnsupportedError as error:  # Remembered, because finding it ran the model.
                self._last = (state, error.what)
        if isinstance(found := self._last[1], str):
            raise UnsupportedError(found)
        spec, kv = found
        return Identity(spec, kv, Switches(configs(model), settings.adapters, kv.layers))

    @torch.no_grad()
    def _identify(self, weights: str, extras: dict[str, str]) -> tuple[NamespaceSpec, ModelKv]:
        kv = ModelKv(self.model, self.step, any_end=self._passes is Passes.ANY)
        keys, values = next(iter(kv.layers.values())).empty
        name = type(base_model(self.model)).__name__
        if not self._digest:  # Two models may both have a revision "main".
            name = self.model.config.name_or_path.rstrip("/") or name
        layers = [
            [index, group, *(f"{each.dtype}{list(each.shape)}" for each in empty)]
            for index, (group, _, empty) in kv.layers.items()
        ]
        spec = NamespaceSpec(
            model=name.encode()[-256:].decode(errors="ignore"),
            engine="transformers",
            engine_format=transformers.__version__,
            weights=weights,
            key_dtype=str(keys.dtype),
            value_dtype=str(values.dtype),
            rope=digest(rope_parameters(self.model)),
            layout=f"layer,kv,head,token,dim:{digest(layers)}",
            layer_count=len(kv.layers),
            tokens_per_segment=self.step,
            hash_scheme=TOKEN_HASH_SCHEME,
            tenant=self._tenant,
            extras=extras,
            groups=kv.groups,
        )
        return spec, kv
