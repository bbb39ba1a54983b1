"""The KV of a run of tokens, as views of tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

States = dict[int, tuple[torch.Tensor, torch.Tensor]]
"""Keys and values by layer, each as [rows, heads, tokens, head size]."""


class Span(NamedTuple):
    """All layers end before token `end`. A sliding layer may start later than the others."""

    states: States
    end: int

    def start(self, layer: int) -> int:
        return self.end - self.states[layer][0].shape[2]

    def map(self, change: Callable[[int, torch.Tensor], torch.Tensor], end: int) -> Span:
        """`change` gets each tensor with the number of its layer."""
        states = self.states.items()
        return Span(
            {at: (change(at, keys), change(at, values)) for at, (keys, values) in states}, end
        )

    def until(self, end: int) -> Span:
        return self.map(lambda layer, each: each[:, :, : max(0, end - self.start(layer))], end)

    def since(self, start_of: Callable[[int], int]) -> Span:
        """Without what lies before the token that `start_of` names for each layer."""
        return self.map(
            lambda layer, each: each[:, :, max(0, start_of(layer) - self.start(layer)) :], self.end
        )

    def row(self, number: int, padding: int) -> Span:
        """One row of a batch, with its tokens counted from the end of its left padding."""
        unpadded = self.since(lambda _: padding)
        return unpadded.map(lambda _, each: each[number : number + 1], self.end - padding)


def stack(rows: Sequence[Span | None], end: int) -> Span:
    """A batch whose rows all end at column `end`, with zeros for left padding.

    None stands for a row that has only padding so far. One row at least must have more.
    """
    filled = {number: row for number, row in enumerate(rows) if row}
    first = next(iter(filled.values()))
    if len(rows) == 1 and first.end == end:
        return first
    states = {}
    for layer, likes in first.states.items():
        # Zeros must not stand for tokens, so the shortest window sets the width.
        windows = [row.end - row.start(layer) for row in filled.values() if row.start(layer)]
        width = min([end, *windows])
        keys, values = (
            like.new_zeros(len(rows), like.shape[1], width, like.shape[3]) for like in likes
        )
        for number, row in filled.items():
            count = min(width, row.end)
            for batch, part in zip((keys, values), row.states[layer], strict=True):
                batch[number, :, -count:] = part[0, :, -count:]
        states[layer] = (keys, values)
    return Span(states, end)
