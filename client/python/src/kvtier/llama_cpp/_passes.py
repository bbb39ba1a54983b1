"""Where to resume a prefill, so that the logits keep the bits of an uninterrupted one.

llama.cpp cuts a prefill into passes, and picks its kernels, which round differently, by the length
of a pass. So the passes after a restore end where they would have ended without it. The first of
them is shortened only as far as leaves it with the same kernels. In a mixture of experts it stays
whole, because each expert's kernel depends on how many of the pass's tokens are routed to it.
"""

from bisect import bisect_right
from typing import Any

_LEAST_TOKENS = 64  # The CPU's flash attention has another kernel for shorter passes.
_ROW_GROUP = 16  # Matrix products take rows in groups, and leftover rows through another kernel.


class Passes:
    """Those in which `llm.eval` would compute the tokens from `start` to `end`."""

    def __init__(self, llm: Any, start: int, end: int) -> None:
        n_batch, n_ubatch = llm.n_batch, llm.context_params.n_ubatch
        experts = llm.metadata.get(f"{llm.metadata['general.architecture']}.expert_count", 0)
        self._least_tokens = n_ubatch if int(experts) else _LEAST_TOKENS
        self._edges = [
            edge
            for batch in range(start, end, n_batch)
            for edge in range(batch, min(batch + n_batch, end), n_ubatch)
        ]
        self._edges.append(end)

    def resume_at(self, available: int) -> int:
        """The most tokens worth keeping of so many. The last token is always computed."""
        if available <= self._edges[0]:
            return available
        index = bisect_right(self._edges, min(available, self._edges[-1] - 1))
        first, end = self._edges[index - 1 : index + 1]
        skipped = max(0, min(available, end - self._least_tokens) - first)
        return first + skipped // _ROW_GROUP * _ROW_GROUP

    def ends_after(self, position: int) -> list[int]:
        return self._edges[bisect_right(self._edges, position) :]
