"""Digests of a loaded model, taken from its tensors and not from the names they were loaded by.

Hashing all weights is too slow for each request, and nothing announces a change to them: PEFT's
merge writes through `.data`, which torch does not count. So each request sums every tensor, which
reads them once as a decode step does, and the hash is taken again only when a sum has moved.
"""

import hashlib
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from kvtier.transformers._support import UnsupportedError

_HASHED_AT_ONCE = 64 << 20


class WeightsDigest:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._seen: object = None
        self._digest = ""

    def current(self) -> str:
        tensors = self._tensors()
        seen = ([(name, *_marks(tensor)) for name, tensor in tensors.items()], _sums(tensors))
        if seen != self._seen:
            with ThreadPoolExecutor(torch.get_num_threads()) as pool:
                hashes = dict(zip(tensors, pool.map(_hash, tensors.values()), strict=True))
            self._digest, self._seen = digest(hashes), seen
        return self._digest

    def _tensors(self) -> dict[str, torch.Tensor]:
        """The state dict has the scales of quantised weights, but lacks buffers such as rope's."""
        everything = self._model.state_dict(keep_vars=True) | dict(self._model.named_buffers())
        once: dict[int, tuple[str, torch.Tensor]] = {}
        for name, tensor in everything.items():
            if not isinstance(tensor, torch.Tensor) or tensor.numel() == 0:
                continue
            if tensor.is_meta or hasattr(tensor, "__tensor_flatten__"):
                raise UnsupportedError(
                    f"for a model whose {name} is offloaded or wrapped, and so cannot be hashed",
                    "name its revision with weights=",
                )
            once.setdefault(id(tensor), (name, tensor))
        return dict(once.values())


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


def _marks(tensor: torch.Tensor) -> tuple[object, ...]:
    """These catch the reorderings that a sum cannot."""
    version = 0 if tensor.is_inference() else tensor._version
    address = tensor.data_ptr() if isinstance(tensor, torch.nn.Parameter) else 0
    return tensor.dtype, tensor.shape, tensor.stride(), version, address


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _sums(tensors: dict[str, torch.Tensor]) -> list[list[int]]:
    by_device = defaultdict(list)
    for tensor in map(_bytes, tensors.values()):
        in_words = len(tensor) % 8 == 0 and tensor.storage_offset() % 8 == 0
        by_device[tensor.device].append((tensor.view(torch.int64) if in_words else tensor).sum())
    return [torch.stack(sums).tolist() for sums in by_device.values()]


def _hash(tensor: torch.Tensor) -> str:
    hasher = hashlib.sha256(f"{tensor.dtype}{list(tensor.shape)}".encode())
    for part in torch.split(_bytes(tensor), _HASHED_AT_ONCE):
        hasher.update(part.cpu().numpy().data)
    return hasher.hexdigest()
