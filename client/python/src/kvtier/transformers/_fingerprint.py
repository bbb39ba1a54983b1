"""Digests of a loaded model, taken from its tensors and not from the names they were loaded by.

Hashing all weights is too slow for each request, and nothing announces a change to them: PEFT's
merge writes through `.data`, which torch does not count. So a check takes a fast checksum of
every tensor, and the hash is taken again only when that checksum has moved.
"""

import functools
import hashlib
import inspect
import json
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from kvtier._engines.checksum import checksum, flat_bytes
from kvtier.transformers._foreign_code import packages
from kvtier.transformers._recording import writes_to
from kvtier.transformers._support import UnsupportedError, base_model
from kvtier.transformers._switches import AdapterState

_HASHED_AT_ONCE = 64 << 20
_NAME_THEM = "name its revision with weights="
# These say where a model came from or how to run it, and change with a save or a move.
_NOT_SETTINGS = {
    "_name_or_path",
    "architectures",
    "auto_map",
    "dtype",
    "transformers_version",
    "use_cache",
}


class WeightsDigest:
    def __init__(self, model: Any) -> None:
        self._model: Any = weakref.ref(model)
        self._seen: object = None
        self._signs: object = None
        self._digest = ""
        self._refusal: tuple[object, str] | None = None

    def looks_changed(self) -> bool:
        """Whether torch has seen a parameter replaced or written since `current`."""
        return self._signs != self._current_signs()

    def _current_signs(self) -> object:
        # `parameters()` takes longer, which shows in a short call.
        modules = self._model().modules()
        found = (each for module in modules for each in module._parameters.values())
        return [(id(each), each.dtype, writes_to(each)) for each in found if each is not None]

    def current(self) -> str:
        """Reads every tensor once."""
        signs = self._current_signs()
        if self._refusal and self._refusal[0] == signs:
            raise UnsupportedError(self._refusal[1], _NAME_THEM)
        try:
            tensors, others = self._contents()
        except UnsupportedError as error:  # Remembered, because a state dict may unpack weights.
            self._refusal = (signs, error.what)
            raise
        forms = [(name, each.dtype, each.shape, each.device) for name, each in tensors.items()]
        seen = (forms, others, checksum(tensors.values()))
        if seen != self._seen:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                hashes = dict(zip(tensors, pool.map(_hash, tensors.values()), strict=True))
            self._digest, self._seen = digest(hashes | others), seen
        self._signs = signs
        return self._digest

    def _contents(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Each tensor under its first name, and a text for each other entry of the model's state.

        That text is the first name of a tied tensor, or the digest of plain data.
        """
        # The state dict has the scales of quantised weights, but lacks buffers such as rope's.
        model = self._model()
        buffers = dict(model.named_buffers(remove_duplicate=False))
        tensors, others = {}, {}
        first_names: dict[int, str] = {}
        for name, value in (model.state_dict(keep_vars=True) | buffers).items():
            if not isinstance(value, torch.Tensor) and _is_plain(value):
                others[name] = digest(value)
            elif isinstance(value, torch.Tensor) and value.numel() == 0:
                continue
            elif not _is_its_bytes(value):
                raise UnsupportedError(
                    f"for a model whose {name} is offloaded, packed or wrapped, "
                    "and so cannot be hashed",
                    _NAME_THEM,
                )
            elif (first := first_names.setdefault(id(value), name)) == name:
                tensors[name] = value
            elif not name.endswith("lm_head.weight"):  # The head comes after all KV.
                others[name] = first
        return tensors, others


class Settings(NamedTuple):
    """All that steers the forward pass and is not in the state dict."""

    digest: str
    adapters: list[AdapterState]
    """The very values that went into the digest."""


def read_settings(model: Any) -> Settings:
    adapters, states, not_causal = {}, [], []
    for name, module in model.named_modules():
        if module.training:
            raise UnsupportedError(
                f"for {name or 'the model'} in training mode", "call model.eval()"
            )
        hooks = module._forward_pre_hooks
        if hooks and any("peft" in packages(hook) for hook in hooks.values()):
            raise UnsupportedError("under adapters that PEFT chooses for each call or token")
        if not vars(module).get("is_causal", True):  # Not refused: a vision tower has such modules.
            not_causal.append(name)
        if type(module).__module__.startswith("peft."):
            # Which adapters are active, disabled or merged, and their scales.
            states.append(state := AdapterState(module))
            if not _is_plain(state.settings):
                raise UnsupportedError(f"under the adapter scale of {name}", "make it a float")
            plain = {key: value for key, value in vars(module).items() if _is_plain(value)}
            adapters[name] = [type(module).__name__, plain | state.settings]
    config = json.loads(model.config.to_json_string(use_diff=False), object_hook=_settings_only)
    code = [type(model).__name__, _source_digest(type(base_model(model)).__module__)]
    attention = [model.config._attn_implementation, not_causal]
    return Settings(digest([code, config, attention, adapters]), states)


def _settings_only(config: dict[str, Any]) -> dict[str, Any]:
    if "model_type" not in config:  # Not a model's or a part's, but for example a quantiser's.
        return config
    return {name: value for name, value in config.items() if name not in _NOT_SETTINGS}


@functools.cache
def _source_digest(module: str) -> str:
    """Tells apart models that bring their own code, as with trust_remote_code."""
    try:
        return digest(inspect.getsource(sys.modules[module]))
    except (KeyError, OSError, TypeError):
        return module


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _is_plain(value: object) -> bool:
    if type(value) is dict:
        return all(isinstance(key, str) and _is_plain(each) for key, each in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, str | int | float)


def _is_its_bytes(value: object) -> bool:
    """Whether it is a tensor that its type, shape and bytes describe in full."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout is torch.strided
        and not (value.is_meta or value.is_quantized or hasattr(value, "__tensor_flatten__"))
    )


def _hash(tensor: torch.Tensor) -> str:
    hasher = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for part in flat_bytes(tensor).split(_HASHED_AT_ONCE):
        hasher.update(part.cpu().numpy().data)
    return hasher.hexdigest()
