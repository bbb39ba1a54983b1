"""Running a model on a DynamicCache, and moving KV between that cache and segments.

A segment holds, for each layer of its group, the keys and then the values of its tokens, each as
[heads, tokens, head size]. Full-attention layers form one group, and each window size another.
"""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from kvtier.namespace import Group, HitRule
from kvtier.transformers._support import UnsupportedError

States = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""Keys and values by layer, each as [1, heads, tokens, head size]."""

# By exact name: their subclasses hold more than keys and values. A dummy holds nothing.
_DUMMY = "DummyLayer"
_RESTORABLE = ("DynamicLayer", "DynamicSlidingWindowLayer", _DUMMY)


class GroupKv(NamedTuple):
    """Views of one group's segments, from position `first` on."""

    first: int
    tensors: list[torch.Tensor]
    """In the order of a segment's bytes, each as [positions, heads, tokens, head size]."""
    segment_bytes: int


class _Layer(NamedTuple):
    group: int
    empty: tuple[torch.Tensor, torch.Tensor]  # Keys and values of no tokens.

    def room(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = (
            like.new_empty(*like.shape[:2], tokens, like.shape[3]) for like in self.empty
        )
        return keys, values


class _Recorder(DynamicCache):
    """Shares a cache's layers and notes what is added, which sliding layers do not keep whole."""

    def __init__(self, cache: DynamicCache) -> None:
        vars(self).update(vars(cache))
        self.added: States = {}

    def update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        keys, values = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        # Views of the cache's own tensors, so that a long pass does not hold its KV twice.
        count = key_states.shape[-2]
        self.added[layer_idx] = (keys[..., -count:, :], values[..., -count:, :])
        return keys, values


class ModelKv:
    """Learns the shapes of a model's KV by running it on two tokens."""

    def __init__(self, model: Any, tokens_per_segment: int) -> None:
        self._model = model
        self._step = tokens_per_segment
        base = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._parameters = inspect.signature(base.forward).parameters
        self.cache_argument = "cache" if "cache" in self._parameters else "past_key_values"

        cache = self.new_cache()
        added = self.forward(cache, torch.zeros((1, 2), dtype=torch.long))
        # A layer that got nothing keeps its state elsewhere, as RecurrentGemma's do.
        layers: list[Any] = cache.layers
        lengths = {each.get_seq_length() for each in layers if type(each).__name__ != _DUMMY}
        shapes = {(states.ndim, states.shape[-2]) for pair in added.values() for states in pair}
        if lengths != {2} or shapes != {(4, 2)}:
            raise UnsupportedError(f"{type(base).__name__}, whose state is not one KV a token")
        window_of = {index: getattr(cache.layers[index], "sliding_window", 0) for index in added}
        windows = sorted(set(window_of.values()))
        # The token that is computed again after a full hit needs a whole window before it.
        self.groups = [
            Group(HitRule.TRAILING_WINDOW, -(-window // self._step)) if window else Group()
            for window in windows
        ]
        self.layers = {
            index: _Layer(windows.index(window_of[index]), (keys[:, :, :0], values[:, :, :0]))
            for index, (keys, values) in sorted(added.items())
        }
        self.segment_bytes = [0] * len(self.groups)
        for index, layer in self.layers.items():
            token_bytes = sum(states[:, :, 0].nbytes for states in added[index])
            self.segment_bytes[layer.group] += token_bytes * self._step

    def new_cache(self) -> DynamicCache:
        cache = DynamicCache(config=self._model.config)
        for index, layer in enumerate(cache.layers):
            if type(layer).__name__ not in _RESTORABLE:
                raise UnsupportedError(f"the {type(layer).__name__} of layer {index}")
        return cache

    def forward(self, cache: DynamicCache, input_ids: torch.Tensor) -> States:
        """Extends the cache by the tokens, and returns what they added. The work has ended."""
        recorder, device = _Recorder(cache), self._model.device
        start = cache.get_seq_length()
        positions = torch.arange(start, start + input_ids.shape[1], device=device)[None]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        self._model(
            input_ids=input_ids.to(device),
            use_cache=True,
            **{self.cache_argument: recorder},
            **{name: value for name, value in optional.items() if name in self._parameters},
        )
        for used in {keys.device for keys, _ in recorder.added.values()}:
            finish_work(used)
        return recorder.added

    def extend(self, cache: DynamicCache, input_ids: torch.Tensor, pass_tokens: int) -> States:
        """As `forward`, in passes of at most `pass_tokens` tokens."""
        count = input_ids.shape[1]
        if count <= pass_tokens:
            return self.forward(cache, input_ids)
        states = {index: layer.room(count) for index, layer in self.layers.items()}
        for start in range(0, count, pass_tokens):
            part = slice(start, start + pass_tokens)
            for index, pair in self.forward(cache, input_ids[:, part]).items():
                for whole, added in zip(states[index], pair, strict=True):
                    whole[:, :, part] = added
        return states

    def _first_position(self, group: int, length: int) -> int:
        """Where the segments start that a hit of this length has of the group."""
        window = self.groups[group].window_segments
        return max(0, length - window) if window else 0

    def leaves_out_head(self, length: int) -> bool:
        return any(self._first_position(group, length) for group in range(len(self.groups)))

    def allocate(self, length: int) -> States:
        """Room for a hit of this length."""
        return {
            index: layer.room((length - self._first_position(layer.group, length)) * self._step)
            for index, layer in self.layers.items()
        }

    def by_group(self, states: States, length: int) -> list[GroupKv]:
        """Views of states that end at position `length`."""
        groups: list[list[torch.Tensor]] = [[] for _ in self.groups]
        for index, layer in self.layers.items():
            for tensor in states[index]:
                groups[layer.group].append(tensor[0].unflatten(1, (-1, self._step)).transpose(0, 1))
        return [
            GroupKv(length - len(tensors[0]), tensors, size)
            for tensors, size in zip(groups, self.segment_bytes, strict=True)
        ]

    def adopt(self, states: States, end: int, tokens: int) -> DynamicCache:
        """A cache of the first `tokens` tokens, over states that end at token `end`. No copy."""
        cache = self.new_cache()
        for index, pair in states.items():
            keys, values = (each[:, :, : each.shape[2] - (end - tokens)] for each in pair)
            cache.update(*self.layers[index].empty, index)
            layer: Any = cache.layers[index]
            if layer.is_sliding:
                first = max(0, keys.shape[2] - (layer.sliding_window - 1))
                keys, values = keys[:, :, first:], values[:, :, first:]
                layer.cumulative_length = tokens
            layer.keys, layer.values = keys, values
        return cache


def snapshot(cache: DynamicCache) -> DynamicCache:
    """Costs nothing, because a dynamic layer replaces its tensors and never writes into them."""
    earlier = copy.copy(cache)
    earlier.layers = [copy.copy(layer) for layer in cache.layers]
    return earlier


def finish_work(device: torch.device) -> None:
    """So that a clock reading includes what has been queued on a GPU."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
