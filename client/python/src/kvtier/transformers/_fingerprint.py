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
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvtier._engines.checksum import checksum, flat_bytes
from kvtier.transformers._foreign_code import packages
from kvtier.transformers._recording import writes_to
from kvtier.transformers._support import UnsupportedError, base_model

_HASHED_AT_ONCE = 64 << 20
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
        self._model = model
        self._seen: object = None
        self._signs: object = None
        self._digest = ""

    def looks_changed(self) -> bool:
        """Whether torch has seen a parameter replaced or written since `current`."""
        return self._signs != self._current_signs()

    def _current_signs(self) -> object:
        # `parameters()` takes longer, which shows in a short call.
        found = (each for module in self._model.modules() for each in module._parameters.values())
        return [(id(each), each.dtype, writes_to(each)) for each in found if each is not None]

    def current(self) -> str:
        """Reads every tensor once."""
        signs, (tensors, ties) = self._current_signs(), self._tensors()
        forms = [(name, each.dtype, each.shape, each.device) for name, each in tensors.items()]
        seen = (forms, ties, checksum(tensors.values()))
        if seen != self._seen:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                hashes = dict(zip(tensors, pool.map(_hash, tensors.values()), strict=True))
            self._digest, self._seen = digest(hashes | ties), seen
        self._signs = signs
        return self._digest

    def _tensors(self) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
        """Each tensor under its first name, and for each further name that first one."""
        # The state dict has the scales of quantised weights, but lacks buffers such as rope's.
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        tensors, ties = {}, {}
        first_names: dict[int, str] = {}
        for name, tensor in (self._model.state_dict(keep_vars=True) | buffers).items():
            if not isinstance(tensor, torch.Tensor) or tensor.numel() == 0:
                continue
            if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
                raise UnsupportedError(
                    f"for a model whose {name} is offloaded or wrapped, and so cannot be hashed",
                    "name its revision with weights=",
                )
            if (first := first_names.setdefault(id(tensor), name)) == name:
                tensors[name] = tensor
            elif not name.endswith("lm_head.weight"):  # The head comes after all KV.
                ties[name] = first
        return tensors, ties


def settings_digest(model: Any) -> str:
    """Of all that steers the forward pass and is not a tensor."""
    adapters = {}
    for name, module in model.named_modules():
        if module.training:
            raise UnsupportedError(
                f"for {name or 'the model'} in training mode", "call model.eval()"
            )
        hooks = module._forward_pre_hooks
        if hooks and any("peft" in packages(hook) for hook in hooks.values()):
            raise UnsupportedError("under adapters that PEFT chooses for each call or token")
        if type(module).__module__.startswith("peft."):
            # Which adapters are active, disabled or merged, and their scales.
            plain = {key: value for key, value in vars(module).items() if _is_plain(value)}
            adapters[name] = [type(module).__name__, plain]
    config = json.loads(model.config.to_json_string(use_diff=False), object_hook=_settings_only)
    code = [type(model).__name__, _source_digest(type(base_model(model)).__module__)]
    return digest([code, config, model.config._attn_implementation, adapters])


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


def _hash(tensor: torch.Tensor) -> str:
    hasher = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for part in flat_bytes(tensor).split(_HASHED_AT_ONCE):
        hasher.update(part.cpu().numpy().data)
    return hasher.hexdigest()
