"""Runs the real llama.cpp on tiny random models, and keeps every bit of its logits."""

import contextlib
import itertools
from typing import NamedTuple

import llama_cpp
import numpy as np
from make_gguf import RANDOM_VOCABULARY

STEP = 64
"""The default number of tokens in a segment."""


class Answer(NamedTuple):
    tokens: list[int]
    logits: list[bytes]


def load(path, **options):
    defaults = {"n_ctx": 2048, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
    return llama_cpp.Llama(str(path), **defaults | options)


def quantize(path, out, kind):
    """With llama.cpp's own quantiser, which has the types that most published models use."""
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype, params.nthread = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}"), 1
    assert llama_cpp.llama_model_quantize(bytes(path), bytes(out), params) == 0
    return out


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(3, RANDOM_VOCABULARY, length).tolist()


def last_logits(llm):
    logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llm.ctx, -1), (llm.n_vocab(),))
    assert np.isfinite(logits).all() and logits.std() > 0
    return logits.tobytes()


def answer(llm, prompt, count=4, after_token=lambda index: None):
    result = Answer([], [])
    with contextlib.closing(llm.generate(prompt, temp=0)) as tokens:
        for index, token in enumerate(itertools.islice(tokens, count)):
            result.tokens.append(token)
            result.logits.append(last_logits(llm))
            after_token(index)
    return result
