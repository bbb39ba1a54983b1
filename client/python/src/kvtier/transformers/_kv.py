"""Running a model on a DynamicCache, and moving KV between that cache and segments.

A segment holds, for each layer of its group, the keys and then the values of its tokens, each as
[heads, tokens, head size]. Full-attention layers form one group, and each window size another.
"""

import copy
import inspect
import weakref
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache

from kvtier.namespace import Group, HitRule
from kvtier.transformers._recording import Recording
from kvtier.transformers._span import Span, States
from kvtier.transformers._support import UnsupportedError, base_model
from kvtier.transformers._switches import Switches

# By exact name: their subclasses hold more than keys and values. A dummy holds nothing.
_DUMMY = "DummyLayer"
_RESTORABLE = ("DynamicLayer", "DynamicSlidingWindowLayer", _DUMMY)
_FOLLOWED = {"update", "reorder_cache"}  # A Recording replaces these methods.
_MOST_ROUNDING = 0.02  # As a share of a tensor's norm. Two rows of one batch may round differently.


class GroupKv(NamedTuple):
    """Views of one group's segments, from position `first` on."""

    first: int
    tensors: list[torch.Tensor]
    """In the order of a segment's bytes, each as [positions, heads, tokens, head size]."""
    segment_bytes: int


class _Layer(NamedTuple):
    group: int
    window: int
    """0 for full attention."""
    empty: tuple[torch.Tensor, torch.Tensor]  # Keys and values of no tokens.


class ModelKv:
    """Learns the shapes of a model's KV by running it on two tokens.

    With `any_end`, a hit has one more segment of each window, so that it can end at any token.
    """

    def __init__(self, model: Any, tokens_per_segment: int, any_end: bool = False) -> None:
        self._weak_model = weakref.ref(model)
        self.step = tokens_per_segment
        self._parameters = inspect.signature(base_model(model).forward).parameters
        self.cache_argument = "cache" if "cache" in self._parameters else "past_key_values"

        cache = self.new_cache()
        added = self._probe(cache)
        window_of = {index: getattr(cache.layers[index], "sliding_window", 0) for index in added}
        windows = sorted(set(window_of.values()))
        # The token that is computed again after a full hit needs a whole window before it.
        self.groups = [
            Group(HitRule.TRAILING_WINDOW, -(-window // self.step) + any_end) if window else Group()
            for window in windows
        ]
        self.layers = {
            index: _Layer(
                windows.index(window_of[index]),
                window_of[index],
                (keys[:1, :, :0], values[:1, :, :0]),
            )
            for index, (keys, values) in sorted(added.items())
        }
        self.segment_bytes = [0] * len(self.groups)
        for index, layer in self.layers.items():
            token_bytes = sum(states[0, :, 0].nbytes for states in added[index])
            self.segment_bytes[layer.group] += token_bytes * self.step

    @property
    def _model(self) -> Any:
        return self._weak_model()

    def _probe(self, cache: DynamicCache) -> States:
        name = type(base_model(self._model)).__name__
        try:
            added = self.forward(cache, torch.tensor([[1, 2], [1, 3]]))
        except torch.cuda.OutOfMemoryError:  # It says nothing about the model, so try again later.
            raise
        except Exception as error:
            raise UnsupportedError(
                f"{name}, which does not run on tokens alone ({error})"
            ) from error
        tensors = [states for pair in added.values() for states in pair]
        # A layer that got nothing keeps its state elsewhere, as RecurrentGemma's do.
        layers: list[Any] = cache.layers
        lengths = {each.get_seq_length() for each in layers if type(each).__name__ != _DUMMY}
        shapes = {(states.ndim, states.shape[0], states.shape[-2]) for states in tensors}
        if lengths != {2} or shapes != {(4, 2, 2)}:
            raise UnsupportedError(f"{name}, whose state is not one KV a token")
        for one, other in (states[:, :, 0].float() for states in tensors):
            if (one - other).norm() > _MOST_ROUNDING * one.norm():
                raise UnsupportedError(f"{name}, whose tokens attend to later ones")
        return added

    def new_cache(self) -> DynamicCache:
        cache = DynamicCache(config=self._model.config)
        for index, layer in enumerate(cache.layers):
            if type(layer).__name__ not in _RESTORABLE:
                raise UnsupportedError(f"the {type(layer).__name__} of layer {index}")
        return cache

    def fits(self, cache: Any) -> bool:
        """Whether a caller's cache works as one from `new_cache` does."""
        if type(cache) is not DynamicCache or cache.offloading or vars(cache).keys() & _FOLLOWED:
            return False
        own, theirs = (
            [
                (type(layer), vars(layer).get("sliding_window"), vars(layer).get("record_past"))
                for layer in each.layers
            ]
            for each in (self.new_cache(), cache)
        )
        grows_alike = not theirs and all(kind is cache.layer_class_to_replicate for kind, *_ in own)
        return grows_alike or own == theirs

    def run(self, cache: DynamicCache, input_ids: torch.Tensor) -> None:
        """Extends the cache by tokens that have no padding, in one pass."""
        start, device = cache.get_seq_length(), self._model.device
        positions = torch.arange(start, start + input_ids.shape[1], device=device)
        optional = {"position_ids": positions.repeat(len(input_ids), 1), "logits_to_keep": 1}
        self._model(
            input_ids=input_ids.to(device),
            use_cache=True,
            **{self.cache_argument: cache},
            **{name: value for name, value in optional.items() if name in self._parameters},
        )

    def forward(
        self,
        cache: DynamicCache,
        input_ids: torch.Tensor,
        pass_tokens: int = 0,
        switches: Switches | None = None,
    ) -> States:
        """As `run`, in passes of `pass_tokens`. Returns what they added, once that is done."""
        start = cache.get_seq_length()
        with Recording(cache, switches=switches) as recording:
            for part in input_ids.split(pass_tokens or input_ids.shape[1], dim=1):
                self.run(cache, part)
        span = recording.span()
        added = span.since(lambda _: start).states if span else {}
        for used in {keys.device for keys, _ in added.values()}:
            finish_work(used)
        return added

    def first_position(self, layer: int, length: int) -> int:
        """Where the segments start that a hit of this length has of the layer."""
        window = self.groups[self.layers[layer].group].window_segments
        return max(0, length - window) if window else 0

    def leaves_out_head(self, length: int) -> bool:
        return any(self.first_position(layer, length) for layer in self.layers)

    def allocate(self, length: int) -> Span:
        """Room for a hit of this length."""

        def room(layer: int, like: torch.Tensor) -> torch.Tensor:
            tokens = (length - self.first_position(layer, length)) * self.step
            return like.new_empty(*like.shape[:2], tokens, like.shape[3])

        empty = Span({index: layer.empty for index, layer in self.layers.items()}, 0)
        return empty.map(room, length * self.step)

    def by_group(self, span: Span, first: int = 0) -> list[GroupKv]:
        """Views of the whole segments that one row has from position `first` on."""
        length = span.end // self.step
        groups: list[list[torch.Tensor]] = [[] for _ in self.groups]
        for index, layer in self.layers.items():
            start = span.start(index)
            count = max(0, length - max(first, -(-start // self.step)))
            for tensor in span.states[index]:
                offset = (length - count) * self.step - start if count else 0
                whole = tensor[0].narrow(1, offset, count * self.step)
                groups[layer.group].append(whole.unflatten(1, (count, self.step)).transpose(0, 1))
        return [
            GroupKv(length - len(tensors[0]), tensors, size)
            for tensors, size in zip(groups, self.segment_bytes, strict=True)
        ]

    def _first_visible(self, layer: int, token: int) -> int:
        window = self.layers[layer].window
        return max(0, token - (window - 1)) if window else 0

    def covers(self, span: Span, tokens: int) -> bool:
        """Whether the span has all that a cache of the first `tokens` tokens holds."""
        return tokens <= span.end and all(
            span.start(layer) <= self._first_visible(layer, tokens) for layer in self.layers
        )

    def visible(self, span: Span) -> States:
        """What a cache that ends with the span holds of it."""
        return span.since(lambda layer: self._first_visible(layer, span.end)).states

    def adopt(self, span: Span, cache: DynamicCache) -> None:
        """Fills an empty cache, without a copy."""
        for index, (keys, values) in sorted(self.visible(span).items()):
            cache.update(keys[:, :, :0], values[:, :, :0], index)
            layer: Any = cache.layers[index]
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = span.end


def snapshot(cache: DynamicCache) -> DynamicCache:
    """Costs nothing, because a dynamic layer replaces its tensors and never writes into them."""
    earlier = copy.copy(cache)
    earlier.layers = [copy.copy(layer) for layer in cache.layers]
    return earlier


def finish_work(device: torch.device) -> None:
    """So that a clock reading includes what has been queued on a GPU."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
