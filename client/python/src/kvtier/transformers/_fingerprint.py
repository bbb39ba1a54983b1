"""Digests of a loaded model, taken from its tensors and not from the names they were loaded by.

Hashing all weights is too slow for each request, and nothing announces a change to them: PEFT's
merge writes through `.data`, which torch does not count. So a check takes a fast checksum of
every tensor, and the hash is taken again only when that checksum has moved.
"""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvtier._engines.checksum import checksum, flat_bytes
from kvtier.transformers._support import UnsupportedError

_HASHED_AT_ONCE = 64 << 20


class WeightsDigest:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._seen: object = None
        self._digest = ""

    def current(self) -> str:
        """Reads every tensor once."""
        tensors, ties = self._tensors()
        forms = [(name, each.dtype, each.shape, each.device) for name, each in tensors.items()]
        seen = (forms, ties, checksum(tensors.values()))
        if seen != self._seen:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                hashes = dict(zip(tensors, pool.map(_hash, tensors.values()), strict=True))
            self._digest, self._seen = digest(hashes | ties), seen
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
        if type(module).__module__.startswith("peft."):
            # Which adapters are active, disabled or merged, and their scales.
            plain = {key: value for key, value in vars(module).items() if _is_plain(value)}
            adapters[name] = [type(module).__name__, plain]
    config = json.loads(model.config.to_json_string(use_diff=False))
    return digest([type(model).__name__, config, model.config._attn_implementation, adapters])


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
