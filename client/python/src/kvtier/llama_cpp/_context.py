"""Restores the start of what a Llama is about to compute, and publishes what it has computed."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kvtier._engines.faults import FaultLog
from kvtier._engines.settings import Settings
from kvtier.keys import hash_tokens
from kvtier.llama_cpp._identity import Identity
from kvtier.llama_cpp._link import Link
from kvtier.llama_cpp._memory import Memory
from kvtier.llama_cpp._passes import Passes
from kvtier.llama_cpp._usage import Uncacheable, Usage

Eval = Callable[[Any, Sequence[int]], None]
"""`Llama.eval` as it is without kvtier."""

_NOT_PLAIN = (
    "the context starts with KV that kvtier cannot match to tokens, such as that of an image, a "
    "loaded state, a shift or an earlier adapter; llm.reset() drops it"
)
_NEEDS_LOGITS = "the request can read the logits of every prompt token, which are not stored"


class CachedContext:
    """Only its constructor raises Uncacheable. It holds no reference to the Llama."""

    def __init__(self, llm: Any, tokens_per_segment: int, settings: Settings) -> None:
        self._step = tokens_per_segment
        self._memory = Memory(llm, tokens_per_segment)
        identity = Identity(llm, settings)
        self._files = identity.files
        spec = identity.spec(llm, self._memory, tokens_per_segment)
        self.link = Link(spec, self._memory.segment_bytes, settings)
        self._watched = self._memory.watched
        self._faults = FaultLog(logging.getLogger("kvtier"))
        self._has_news = False
        self.last_key = b""
        """Of the tokens that were last looked up or published."""
        self.most_marked_rows: int | None = None
        """Of the rows of `llm.scores` that a restore skips, so many are set to NaN."""

    def prefill(
        self, llm: Any, evaluate: Eval, tokens: Sequence[int], usage: Usage, all_logits: bool
    ) -> None:
        """Like `Llama.eval`, but restores what it can, unless the caller reads `all_logits`."""
        start = usage.live_tokens = llm.n_tokens
        usage.prompt_tokens = start + len(tokens)
        pieces, self.last_key = [tokens], b""
        if start > len(self._watched.tokens):
            self._note(Uncacheable(_NOT_PLAIN), usage)
        elif all_logits:
            usage.reasons.append(_NEEDS_LOGITS)
        elif usage.prompt_tokens <= llm.n_ctx() and _are_tokens(llm, tokens):
            pieces = self._restore(llm, [*self._watched.tokens[:start], *tokens], usage)
        began = time.perf_counter()
        for piece in pieces:
            self.compute(llm, evaluate, piece)
        usage.prefill_seconds = time.perf_counter() - began

    def compute(self, llm: Any, evaluate: Eval, tokens: Sequence[int]) -> None:
        """`Llama.eval`, noting which tokens the new KV stands for."""
        start = llm.n_tokens
        try:
            evaluate(llm, tokens)
        finally:  # An interrupted call keeps its whole batches.
            if len(self._watched.tokens) == start:
                self._watched.tokens += llm.input_ids[start : llm.n_tokens].tolist()
                self._has_news |= llm.n_tokens // self._step > start // self._step

    def publish(self, usage: Usage) -> None:
        """Does nothing unless a segment has been completed since the last call."""
        if not self._has_news or not self._watched.tokens:
            return
        self._has_news, began = False, time.perf_counter()
        try:
            if keys := self._keys(self._watched.tokens):
                self.link.publish(keys, self._memory.export, usage)
        except Uncacheable as reason:
            self._note(reason, usage)
        usage.export_seconds += time.perf_counter() - began

    def close(self) -> None:
        self.link.close()
        self._files.close()

    def _restore(self, llm: Any, prompt: list[int], usage: Usage) -> list[Sequence[int]]:
        """Returns the rest of the prompt, in the pieces in which to compute it."""
        start, began = llm.n_tokens, time.perf_counter()
        passes = Passes(llm, start, len(prompt))
        try:
            self._append_hit(llm, prompt, passes, usage)
        except Uncacheable as reason:
            self._note(reason, usage)
        llm.n_tokens = passes.resume_at(llm.n_tokens)  # Llama.eval drops the KV beyond it.
        if llm.n_tokens == start:
            return [prompt[start:]]
        usage.restored_tokens = max(0, llm.n_tokens - start)
        if llm._logits_all:
            llm.scores[start : llm.n_tokens][: self.most_marked_rows] = np.nan
        usage.import_seconds = time.perf_counter() - began
        edges = [llm.n_tokens, *passes.ends_after(llm.n_tokens)]
        return [prompt[first:end] for first, end in itertools.pairwise(edges)]

    def _append_hit(self, llm: Any, prompt: list[int], passes: Passes, usage: Usage) -> None:
        """Moves `llm.n_tokens`. It moves back if llama.cpp refuses a segment that replaces KV."""
        step, start = self._step, llm.n_tokens
        if passes.resume_at(len(prompt) // step * step) <= start:
            self.link.count_miss(len(prompt) - start)
            return
        if not (lease := self.link.acquire(self._keys(prompt), start // step, usage)):
            return
        with lease:
            wanted = passes.resume_at(lease.length * step)
            positions = range(start // step, -(-wanted // step) if wanted > start else 0)
            segments = self.link.read(lease, positions, usage)
            for position, data in enumerate(segments, positions.start):
                first, end = position * step, (position + 1) * step
                if position == positions.start:
                    self._memory.cut(first)
                    llm.n_tokens, llm._requires_eval = first, True
                self._memory.append(data)
                self._watched.tokens += prompt[first:end]
                llm.input_ids[first:end] = prompt[first:end]
                llm.n_tokens = end

    def _keys(self, tokens: list[int]) -> list[bytes]:
        self._files.check()
        self._memory.check()
        keys = hash_tokens(tokens, self._step, adapter=self._watched.adapters())
        self.last_key = keys[-1] if keys else b""
        return keys

    def _note(self, reason: Uncacheable, usage: Usage) -> None:
        if str(reason) not in usage.reasons:
            usage.reasons.append(str(reason))
        self._faults.warn("a request is not cached", reason)


def _are_tokens(llm: Any, tokens: Sequence[int]) -> bool:
    """If they are not, the caller is to get llama.cpp's own error."""
    return len(tokens) > 0 and min(tokens) >= 0 and max(tokens) < llm.n_vocab()
