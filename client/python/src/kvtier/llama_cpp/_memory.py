"""Copies ranges of tokens out of and into the KV of a Llama's context.

llama.cpp saves and loads only whole sequences, but copying a range from one sequence to another
merely tags its cells. So a spare sequence stands in for the range. A Llama's context is made for
one sequence; a second one may still be tagged and loaded, but not saved. Using that leaves the
context, and so the choice of kernels and every logit, as they are without kvtier.
"""

import contextlib
import ctypes
import hashlib
from collections.abc import Iterator
from typing import Any

import llama_cpp
import numpy as np

from kvtier._arrays import Bytes
from kvtier.llama_cpp._usage import Uncacheable
from kvtier.llama_cpp._watch import watched

_REAL, _SPARE = 0, 1
_PROBE_TOKENS = 8
_HEADER_BYTES = 8  # All that a partial save of a model with only full attention holds.
_NO_RANGES = "this model has {}, which llama.cpp cannot save for a range of tokens"


class Memory:
    """Raises Uncacheable for a model whose state is not the sum of its ranges.

    Making one empties the context.
    """

    def __init__(self, llm: Any, tokens_per_segment: int) -> None:
        _check_kind(llm, tokens_per_segment)
        self._ctx = llm.ctx
        self._memory = llama_cpp.llama_get_memory(llm.ctx)
        self._step = tokens_per_segment
        self.watched = watched(llm.ctx)
        try:
            self.fingerprint, self.segment_bytes = self._probe(llm)
        finally:
            llm.reset()
            llama_cpp.llama_memory_clear(self._memory, False)
            llama_cpp.llama_perf_context_reset(self._ctx)

    def check(self) -> None:
        if llama_cpp.llama_memory_seq_pos_max(self._memory, _SPARE) >= 0:
            raise Uncacheable(f"the program uses sequence {_SPARE}, which kvtier needs")

    def export(self, positions: range, rows: Bytes) -> None:
        """Fills one row for each of these segments."""
        self._export(positions, self._step, rows)

    def cut(self, length: int) -> None:
        if length:
            llama_cpp.llama_memory_seq_rm(self._memory, _REAL, length, -1)
        else:  # This also drops a pending shift, which would rotate what is appended.
            llama_cpp.llama_memory_clear(self._memory, False)

    def append(self, data: Bytes) -> None:
        """`data` is an exported segment, which knows its positions."""
        with self._unwatched():
            try:
                if not llama_cpp.llama_state_seq_set_data(self._ctx, _at(data), len(data), _SPARE):
                    raise Uncacheable("llama.cpp refused a stored segment")
                llama_cpp.llama_memory_seq_cp(self._memory, _SPARE, _REAL, -1, -1)
            finally:
                llama_cpp.llama_memory_seq_rm(self._memory, _SPARE, -1, -1)

    def _export(self, positions: range, step: int, rows: Bytes) -> Bytes:
        size = rows.shape[1]
        with self._unwatched(), self._parked():
            for position, row in zip(positions, rows, strict=True):
                self._show(position * step, (position + 1) * step)
                if llama_cpp.llama_state_seq_get_data(self._ctx, _at(row), size, _REAL) != size:
                    raise Uncacheable("llama.cpp no longer has all of a segment's KV")
        return rows

    def _show(self, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, _REAL, -1, -1)
        llama_cpp.llama_memory_seq_cp(self._memory, _SPARE, _REAL, start, end)

    @contextlib.contextmanager
    def _parked(self) -> Iterator[None]:
        """The spare holds every cell meanwhile, so that the real sequence can be any range."""
        llama_cpp.llama_memory_seq_cp(self._memory, _REAL, _SPARE, -1, -1)
        try:
            yield
        finally:
            self._show(-1, -1)
            llama_cpp.llama_memory_seq_rm(self._memory, _SPARE, -1, -1)

    @contextlib.contextmanager
    def _unwatched(self) -> Iterator[None]:
        """An interrupt may leave the sequence half edited, so then its tokens stay unknown."""
        tokens, self.watched.tokens = self.watched.tokens, []
        try:
            yield
        except Uncacheable:
            self.watched.tokens = tokens
            raise
        self.watched.tokens = tokens

    def _probe(self, llm: Any) -> tuple[str, int]:
        """Computes a few tokens, and checks that their KV survives a trip in two ranges.

        Returns a digest of that KV, and the size of a segment. The digest depends on what no
        setting shows, such as this machine's kernels, or whether n_ctx selects long rope factors.
        """
        llm.reset()
        self.cut(0)
        llm.eval([llm.n_vocab() * n // _PROBE_TOKENS for n in range(_PROBE_TOKENS)])
        whole = self._size()
        partial = llama_cpp.llama_state_seq_get_size_ext(
            self._ctx, _REAL, llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        )
        if partial > _HEADER_BYTES and not llama_cpp.llama_model_n_swa(llm.model):
            raise Uncacheable(_NO_RANGES.format("compressed state"))
        half = _PROBE_TOKENS // 2
        with self._parked():
            self._show(0, half)
            half_bytes = self._size()
        before = self._export(range(1), _PROBE_TOKENS, np.zeros((1, whole), np.uint8))
        halves = self._export(range(2), half, np.zeros((2, half_bytes), np.uint8))
        llama_cpp.llama_memory_clear(self._memory, True)
        for data in halves:
            self.append(data)
        if not np.array_equal(self._export(range(1), _PROBE_TOKENS, np.zeros_like(before)), before):
            raise Uncacheable("this model's KV does not survive being copied in ranges")
        token_bytes = (whole - half_bytes) // half
        segment_bytes = half_bytes + token_bytes * (self._step - half)
        return hashlib.sha256(before.data).hexdigest(), segment_bytes

    def _size(self) -> int:
        return int(llama_cpp.llama_state_seq_get_size(self._ctx, _REAL))


def _check_kind(llm: Any, tokens_per_segment: int) -> None:
    model = llm.model
    if llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model):
        raise Uncacheable(_NO_RANGES.format("recurrent layers"))
    if llm.context_params.embeddings:
        raise Uncacheable("this Llama was made with embedding=True; generate text with another")
    if (
        not llama_cpp.llama_get_memory(llm.ctx)
        or llama_cpp.llama_model_has_encoder(model)
        or not llama_cpp.llama_get_causal_attn(llm.ctx)
    ):
        raise Uncacheable("this model is not a causal decoder, so a prefix has no KV of its own")
    if window := llama_cpp.llama_model_n_swa(model):
        if not llm.context_params.swa_full:
            raise Uncacheable("sliding-window layers drop old KV with swa_full=False; remove it")
        if window < tokens_per_segment:
            raise Uncacheable(
                f"the model's window of {window} tokens is shorter than a segment; "
                f"set tokens_per_segment to {window} or less"
            )


def _at(data: Bytes) -> Any:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
