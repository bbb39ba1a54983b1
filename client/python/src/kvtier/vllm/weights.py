"""Notices that the ranks' weights have changed, by a checksum of their content.

A checksum reads the weights once, as a decode step does. So it is taken only after something that
could have changed them, and not before the next step that needs the answer.
"""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from kvtier._engines.checksum import checksum
from kvtier._engines.faults import FaultLog

_THIS_PROCESS = secrets.token_hex(16)
_KV_SCALES = "_q_scale_float", "_k_scale_float", "_v_scale_float"
_patches: dict[int, object] = {}
"""Each `forward` that a module was given, kept so that no later one gets the same id."""


@dataclass
class EngineCache:
    """What is known of one of vLLM's own caches, which outlast an update unless they are reset."""

    is_empty: bool = True
    is_stale: bool = False
    """Whether it may hold something that other weights have computed."""
    has_foreign_media: bool = False
    """Whether it may hold KV that another connector has loaded by the id of some media."""

    def note_new_weights(self) -> None:
        self.is_stale = not self.is_empty

    def note_reset(self) -> None:
        self.is_empty, self.is_stale, self.has_foreign_media = True, False, False


class Weights:
    def __init__(
        self, call_ranks: Callable[..., list[Any]], is_exposed: bool, faults: FaultLog
    ) -> None:
        """`is_exposed` says that a program can reach the model without a call to the ranks."""
        self._call_ranks = call_ranks
        self._is_exposed = is_exposed
        self._faults = faults
        self._loaded = self._current = self._read()
        self._is_checked = True
        self.have_ever_changed = False
        self.is_suspect = False
        """Set it after anything that may have changed them."""

    @property
    def version(self) -> str:
        """Empty for the weights that the engine started with."""
        return "" if self._current == self._loaded else self._current

    def note_step(self) -> None:
        self._is_checked = not self._is_exposed

    def have_changed(self) -> bool:
        """Since the last call. The weights must be awake."""
        if self._is_checked and not self.is_suspect:
            return False
        earlier, self._current = self._current, self._read()
        self._is_checked, self.is_suspect = True, False
        self.have_ever_changed |= self._current != earlier
        return self._current != earlier

    def _read(self) -> str:
        answers = self._call_ranks(checksum_in_rank)
        for answer in answers:
            if isinstance(answer, str):
                self._faults.warn(
                    "the weights cannot be read, so this engine stops sharing whenever they may "
                    "have changed",
                    answer,
                )
                return secrets.token_hex(32)
        return hashlib.sha256(b"".join(answers)).hexdigest()


def checksum_in_rank(worker: Any) -> bytes | str:
    """Returns a failure as text, because an exception would stop the engine."""
    try:
        models = [worker.get_model(), getattr(worker, "get_draft_model", lambda: None)()]
        return b"".join(_checksum(model) for model in models if model is not None)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def _checksum(model: torch.nn.Module) -> bytes:
    modules: list[Any] = list(model.modules())
    if any(getattr(each, "cpu_linear", None) and not each.weight.numel() for each in modules):
        raise ValueError("vLLM's CPU build keeps the linear layers' weights packed, out of reach")
    # The state dict leaves out the buffers that are computed, such as the rotary table.
    values = {**dict(model.named_buffers()), **model.state_dict(keep_vars=True)}.values()
    scales = [vars(each)[name] for each in modules for name in _KV_SCALES if name in vars(each)]
    tensors = (part for each in values for part in _parts(each))
    return checksum(tensors) + f"{scales} {_added_code(modules)}".encode()


def _added_code(modules: list[torch.nn.Module]) -> str:
    """A hook or patch, such as one that steers activations, is code that no other process knows."""
    hooks = [key for each in modules for key in (*each._forward_pre_hooks, *each._forward_hooks)]
    patched = {place: each.forward for place, each in enumerate(modules) if "forward" in vars(each)}
    _patches.update((id(forward), forward) for forward in patched.values())
    patches = [(place, id(forward)) for place, forward in patched.items()]
    return f"{_THIS_PROCESS} {hooks} {patches}" if hooks or patches else ""


def _parts(value: Any) -> Iterator[torch.Tensor]:
    """vLLM's shared weights and TorchAO's quantised ones keep their bytes in inner tensors."""
    if isinstance(partitions := getattr(value, "partitions", None), dict):
        for part in partitions.values():
            yield from _parts(part)
    elif hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _parts(getattr(value, name))
    elif isinstance(value, torch.Tensor) and value.numel() and not value.is_meta:
        yield value.data
