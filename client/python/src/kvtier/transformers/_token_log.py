"""Watches `generate` choose its tokens."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from transformers import StoppingCriteria, StoppingCriteriaList

from kvtier.transformers._kv import finish_work


class TokenLog(StoppingCriteria):
    """Notes each token and when it was chosen. Unlike a streamer, it also works with beams."""

    def __init__(self) -> None:
        self.times: list[float] = []
        self.tokens: list[torch.Tensor] = []
        """For each step, the token of each row that the next pass gets. Meaningless with beams."""

    def added_to(self, options: Mapping[str, Any]) -> dict[str, Any]:
        criteria = StoppingCriteriaList([*(options.get("stopping_criteria") or ()), self])
        return {**options, "stopping_criteria": criteria}

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        finish_work(input_ids.device)
        self.times.append(time.perf_counter())
        self.tokens.append(input_ids[:, -1].clone())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)
