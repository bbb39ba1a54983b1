"""Follows a DynamicCache while a model extends it."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from transformers import DynamicCache

from kvtier.transformers._span import Span
from kvtier.transformers._switches import Switches


class Recording:
    """Keeps what sliding layers drop. The cache is as it was once the `with` block has ended.

    `earlier` is what the cache has at the start, and may reach back further than its windows.
    `shared` says that others can reach the cache, and so might edit it between two passes.
    Each run of `beams` rows belongs to one prompt. `switches` are looked at in each layer.
    """

    def __init__(
        self,
        cache: Any,
        earlier: Span | None = None,
        *,
        shared: bool = False,
        beams: int = 1,
        switches: Switches | None = None,
    ) -> None:
        self._cache = cache
        self._shared = shared
        self._beams = beams
        self._switches = switches
        self._edited = False
        self._start = cache.get_seq_length()
        self._ends: dict[int, int] = {}
        self._left: dict[int, tuple[list[torch.Tensor], list[int]]] = {}
        self._sliding: defaultdict[int, list[tuple[torch.Tensor, torch.Tensor]]] = defaultdict(list)
        for index, pair in earlier.states.items() if earlier else ():
            if self._cache.layers[index].is_sliding:
                self._sliding[index].append(pair)

    def __enter__(self) -> Recording:
        self._cache.update = self._update
        if self._shared and self._beams > 1:
            self._cache.reorder_cache = self._reorder
        return self

    def __exit__(self, *_: object) -> None:
        del self._cache.update
        vars(self._cache).pop("reorder_cache", None)

    def span(self) -> Span | None:
        """All that is known of the cache's KV. None unless the model alone has made it."""
        ends = set(self._ends.values())
        end = self._cache.get_seq_length()
        if self._edited or any(map(self._differs, self._left)) or len(ends) != 1:
            return None
        undone = ends.pop() - end  # `generate` may run one step too many, and crop it.
        if undone not in (0, 1):
            return None
        states = {}
        for index in self._ends:
            layer = self._cache.layers[index]
            states[index] = (layer.keys, layer.values)
            if layer.is_sliding:
                pieces = self._sliding.pop(index)
                keys, values = (
                    parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)
                    for parts in zip(*pieces[: len(pieces) - undone], strict=True)
                )
                states[index] = (keys, values)
        return Span(states, end)

    def _update(
        self, key_states: Any, value_states: Any, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._switches:
            self._switches.look(layer_idx)
        self._edited |= layer_idx in self._left and self._differs(layer_idx)
        keys, values = DynamicCache.update(
            self._cache, key_states, value_states, layer_idx, *args, **kwargs
        )
        if key_states is None:
            return keys, values
        layer, count = self._cache.layers[layer_idx], key_states.shape[-2]
        self._ends[layer_idx] = self._ends.get(layer_idx, self._start) + count
        if layer.is_sliding:
            added = (keys[..., -count:, :], values[..., -count:, :])
            if 2 * count < keys.shape[-2]:  # A view would keep the whole window alive.
                added = (added[0].clone(), added[1].clone())
            self._sliding[layer_idx].append(added)
        if self._shared:
            self._note(layer_idx)
        return keys, values

    def _reorder(self, beam_idx: Any) -> None:
        """Beam search swaps the rows of each prompt, which leaves the prompt's KV as it was."""
        rows = torch.arange(len(beam_idx), device=beam_idx.device)
        among_beams = torch.equal(beam_idx.long() // self._beams, rows // self._beams)
        self._edited |= not among_beams or any(map(self._differs, self._left))
        DynamicCache.reorder_cache(self._cache, beam_idx)
        for index in self._left:
            self._note(index)

    def _note(self, index: int) -> None:
        layer = self._cache.layers[index]
        tensors = [layer.keys, layer.values]
        self._left[index] = (tensors, list(map(writes_to, tensors)))

    def _differs(self, index: int) -> bool:
        layer, (tensors, writes) = self._cache.layers[index], self._left[index]
        same = layer.keys is tensors[0] and layer.values is tensors[1]
        return not same or writes != list(map(writes_to, tensors))


def writes_to(tensor: torch.Tensor) -> int:
    """torch's count, which misses writes through `.data` or NumPy and those in inference mode."""
    return 0 if tensor.is_inference() else int(tensor._version)
