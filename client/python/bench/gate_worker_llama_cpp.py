"""The gate's `llama.cpp` backend: a GGUF model on the CPU, through kvtier.llama_cpp.

A request's digest covers all of its logits and every byte of its KV, since rounding can hide a
wrong byte from the logits. For every arm to give the same digest, a token's KV must not depend on
which request computed it, but llama.cpp's rounding depends on the length of a forward pass. So:

- Every pass of a prefill is one segment long, and only a prompt's unstored end is shorter.
- No prompt contains an earlier answer, whose KV came from passes of one token. Each piece of a
  prompt starts with a token that is never generated.
"""

import contextlib
import ctypes
import hashlib
import itertools
import os
import queue
import textwrap
import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import numpy.typing as npt
import xxhash
from gate_worker import Answer, Json, prose, work

import kvtier.llama_cpp
from kvtier.llama_cpp import PrefixCache, Usage

Tokens = npt.NDArray[np.int32]

PIECE_MARK = 0


def piece_of(seed: int, length: int, corpus: Tokens) -> Tokens:
    """After the mark it spells its seed, because short stretches of prose can be equal."""
    head = np.array([PIECE_MARK, *(1 + byte for byte in seed.to_bytes(4, "little"))], np.int32)
    return np.concatenate([head, corpus[(seed + np.arange(length)) % len(corpus)]])[:length]


def prompts_of(cell: Json) -> list[list[int]]:
    vocabulary = llama_cpp.Llama(cell["model"], vocab_only=True, verbose=False)
    with contextlib.closing(vocabulary):
        # In lines, because some of llama.cpp's tokenizers take time quadratic in the length.
        lines = (f" {line}".encode() for line in textwrap.wrap(prose(), 1000))
        corpus = np.concatenate([vocabulary.tokenize(line, add_bos=False) for line in lines])
    return [
        np.concatenate([piece_of(seed, length, corpus) for seed, length in pieces]).tolist()
        for pieces in cell["prompts"]
    ]


class Slot:
    """A context of llama.cpp, which serves one request at a time."""

    def __init__(self, cell: Json, context_tokens: int, threads: int) -> None:
        step = cell["segment_tokens"]
        kv_type = getattr(llama_cpp, f"GGML_TYPE_{cell['kv_type'].upper()}")
        self.llm = llama_cpp.Llama(
            cell["model"],
            n_ctx=max(context_tokens, step),
            n_batch=max(context_tokens, step),
            n_ubatch=step,
            n_threads=threads,
            n_threads_batch=threads,
            type_k=kv_type,
            type_v=kv_type,
            flash_attn=cell["kv_type"] != "f16",  # llama.cpp needs it for a quantised V.
            verbose=False,
        )
        if context_tokens > (trained := llama_cpp.llama_model_n_ctx_train(self.llm.model)):
            raise ValueError(
                f"a request has {context_tokens} tokens, and the model's context {trained}"
            )
        self.llm.sample = self._sample
        self.cache: PrefixCache | None = None
        self._digest = xxhash.xxh3_64()

    def answer(self, prompt: list[int], output_tokens: int) -> Answer:
        self.llm.reset()  # Or llama.cpp would reuse its previous prompt, and not ask the cache.
        self._digest.reset()
        started = time.perf_counter()
        with contextlib.closing(self.llm.generate(prompt, temp=0)) as tokens:
            times = [time.perf_counter() for _ in itertools.islice(tokens, output_tokens)]
        usage = Usage(prompt_tokens=len(prompt), prefill_seconds=times[0] - started)
        if self.cache:
            self.cache.flush()  # The next request may be this one's next turn.
            usage = self.cache.usage
        self._digest.update(self.state())
        return Answer(started, times, usage.prefill_seconds, usage, self._digest.hexdigest())

    def state(self) -> memoryview:
        size = llama_cpp.llama_state_seq_get_size(self.llm.ctx, 0)
        state = np.empty(size, np.uint8)
        target = state.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
        if llama_cpp.llama_state_seq_get_data(self.llm.ctx, target, size, 0) != size:
            raise RuntimeError("llama.cpp could not save a request's KV")
        return state.data

    def _sample(self, **_: Any) -> int:
        """Replaces `Llama.sample`. It is greedy, but never picks the mark."""
        pointer = llama_cpp.llama_get_logits_ith(self.llm.ctx, -1)
        logits = np.ctypeslib.as_array(pointer, (self.llm.n_vocab(),))
        self._digest.update(logits.data)
        return PIECE_MARK + 1 + int(logits[PIECE_MARK + 1 :].argmax())


class LlamaCppEngine:
    def __init__(self, cell: Json) -> None:
        threads = cell["threads"] or len(os.sched_getaffinity(0))
        self.cpu_threads: int | None = threads
        self._cell = cell
        self._prompts = prompts_of(cell)
        longest = max(map(len, self._prompts)) + cell["output_tokens"]
        self._slots = [Slot(cell, longest, threads) for _ in range(cell["concurrency"])]
        self._idle: queue.SimpleQueue[Slot] = queue.SimpleQueue()
        for slot in self._slots:
            self._idle.put(slot)

    def describe(self) -> Json:
        cell, slot = self._cell, self._slots[0]
        digest = hashlib.sha256(repr(self._prompts).encode())
        with open(cell["model"], "rb") as model:
            while part := model.read(1 << 24):
                digest.update(part)
        sizes = []
        for _ in range(2):
            slot.llm.eval([PIECE_MARK])
            sizes.append(len(slot.state()))
        return {
            "description": f"{Path(cell['model']).name} ({slot.llm.metadata.get('general.name')}, "
            f"{llama_cpp.llama_model_n_layer(slot.llm.model)} layers) with {cell['kv_type']} KV "
            f"on the CPU; llama-cpp-python {llama_cpp.__version__} (threads: {self.cpu_threads})",
            "sha256": digest.hexdigest(),
            "bytes_per_token": sizes[1] - sizes[0],
        }

    def attach(self, runtime_dir: str) -> None:
        for slot in self._slots:
            if slot.cache:
                slot.cache.close()
            slot.cache = None
            if runtime_dir:
                slot.cache = kvtier.llama_cpp.attach(
                    slot.llm,
                    runtime_dir=runtime_dir,
                    tokens_per_segment=self._cell["segment_tokens"],
                    weights="the cell's model",  # A run's daemon meets no other.
                )
                if slot.cache.unsupported:
                    raise ValueError(slot.cache.unsupported)

    def answer(self, request: int) -> Answer:
        slot = self._idle.get()
        try:
            return slot.answer(self._prompts[request], self._cell["output_tokens"])
        finally:
            self._idle.put(slot)


if __name__ == "__main__":
    work(LlamaCppEngine)
