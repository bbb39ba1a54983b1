"""The namespace of a loaded model, which follows the model as it changes."""

from typing import Any, NamedTuple

import torch
import transformers

from kvtier.keys import TOKEN_HASH_SCHEME
from kvtier.namespace import NamespaceSpec
from kvtier.transformers._fingerprint import WeightsDigest, digest, settings_digest
from kvtier.transformers._kv import ModelKv
from kvtier.transformers._support import check_model, rope_parameters


class Identity(NamedTuple):
    spec: NamespaceSpec
    kv: ModelKv


class Identifier:
    def __init__(
        self, model: Any, tokens_per_segment: int, tenant: str, weights: str, reproducible: bool
    ) -> None:
        self._model = model
        self._step = tokens_per_segment
        self._tenant = tenant
        self._reproducible = reproducible
        self._weights = weights
        self._digest = None if weights else WeightsDigest(model)
        self._last: tuple[object, Identity] | None = None

    def current(self, *, read_weights: bool = True) -> Identity:
        """The same object for as long as nothing that changes the KV has changed.

        Without `read_weights` it may name earlier weights, so restore and publish nothing under it.
        """
        model = self._model
        check_model(model)
        if self._digest and read_weights:
            self._weights = self._digest.current()
        device = model.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        extras = {
            "settings": settings_digest(model),
            "torch": str(torch.__version__),
            "arithmetic": f"{device}, {model.dtype}, autocast {autocast}",
        }
        if not self._reproducible:  # Its KV rounds differently, so the two kinds must not mix.
            extras["prefill"] = "passes of any length"
        state = (self._weights, extras, model.device)
        if self._last is None or self._last[0] != state:
            self._last = (state, self._identify(self._weights, extras))
        return self._last[1]

    def _identify(self, weights: str, extras: dict[str, str]) -> Identity:
        kv = ModelKv(self._model, self._step)
        keys, values = next(iter(kv.layers.values())).empty
        name = self._model.config.name_or_path or type(self._model).__name__
        layers = [
            [index, group, *(f"{each.dtype}{list(each.shape)}" for each in empty)]
            for index, (group, empty) in kv.layers.items()
        ]
        spec = NamespaceSpec(
            model=name.encode()[-256:].decode(errors="ignore"),
            engine="transformers",
            engine_format=transformers.__version__,
            weights=weights,
            key_dtype=str(keys.dtype),
            value_dtype=str(values.dtype),
            rope=digest(rope_parameters(self._model)),
            layout=f"layer,kv,head,token,dim:{digest(layers)}",
            layer_count=len(kv.layers),
            tokens_per_segment=self._step,
            hash_scheme=TOKEN_HASH_SCHEME,
            tenant=self._tenant,
            extras=extras,
            groups=kv.groups,
        )
        return Identity(spec, kv)
