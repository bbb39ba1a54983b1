"""Whatever a program does to its context, a key gets only the plain KV of its tokens."""

import ctypes

import llama_cpp
import numpy as np
import pytest
from llama_cpp import llama_set_adapter_cvec  # Bound to this name before kvtier sees any call.
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from llama_rig import STEP, answer, load, prompt_of
from make_gguf import make_random_lora

WIDTH = 128
PROMPT = prompt_of(400)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def set_lora(llm, path):
    lora = llama_cpp.llama_adapter_lora_init(llm.model, bytes(path))
    loras = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(lora)
    assert llama_cpp.llama_set_adapters_lora(llm.ctx, loras, 1, (ctypes.c_float * 1)(1)) == 0


def set_control_vector(llm, seed):
    vector = noise(2, WIDTH, seed=seed)
    data = vector.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    assert llama_set_adapter_cvec(llm.ctx, data, vector.size, WIDTH, 1, 2) == 0


@pytest.fixture(params=["lora", "control vector"])
def adapt(request, tmp_path):
    """Sets one of many adapters of a kind, or with None removes it."""

    def lora(llm, seed):
        if seed is None:
            return llama_cpp.llama_set_adapters_lora(llm.ctx, None, 0, None)
        make_random_lora(tmp_path / "lora.gguf", seed=seed)
        set_lora(llm, tmp_path / "lora.gguf")

    def control(llm, seed):
        if seed is None:
            return llama_set_adapter_cvec(llm.ctx, None, 0, WIDTH, 0, 0)
        set_control_vector(llm, seed)

    return lora if request.param == "lora" else control


def test_adapters_that_are_set_later_each_have_their_own_kv(attached, model_of, adapt):
    path, answers = model_of(layers=3), []
    plain, (llm, cache) = load(path), attached(path)
    for seed, hits in ((None, False), (0, False), (1, False), (0, True), (None, True)):
        for each in (plain, llm):
            adapt(each, seed)
            each.reset()
        expected = answer(plain, PROMPT)
        assert answer(llm, PROMPT) == expected and (expected in answers) == hits
        assert bool(cache.usage.restored_tokens) == hits
        answers.append(expected)
        cache.flush()


def test_kv_of_two_adapters_in_one_context_is_not_stored(attached, model_of, adapt):
    path = model_of(layers=3)
    plain, (llm, cache) = load(path), attached(path)
    for each in (plain, llm):
        answer(each, PROMPT[:30])
        adapt(each, 0)
    assert answer(llm, PROMPT) == answer(plain, PROMPT)
    cache.flush()
    assert cache.usage.published_tokens == 0 and "llm.reset()" in cache.usage.reasons[0]
    llm.reset()
    answer(llm, PROMPT, after_token=lambda _: adapt(llm, 1))
    cache.flush()
    assert cache.usage.published_tokens == 0


def shift(llm, other):
    """Drops tokens 10 to 19, as a context shift does."""
    llm._ctx.kv_cache_seq_rm(0, 10, 20)
    llm._ctx.kv_cache_seq_shift(0, 20, -1, -10)
    llm.input_ids[10 : llm.n_tokens - 10] = llm.input_ids[20 : llm.n_tokens].copy()
    llm.n_tokens -= 10


def punch_a_hole(llm, other):
    llm._ctx.kv_cache_seq_rm(0, 10, 20)


def compress_positions(llm, other):
    memory = llama_cpp.llama_get_memory(llm.ctx)
    llama_cpp.llama_memory_seq_div(memory, 0, 0, 20, 2)


def add_an_image(llm, other):
    """As the multimodal chat handlers do: embeddings, under whatever ids are in `input_ids`."""
    count, start = 8, llm.n_tokens
    batch = llama_cpp.llama_batch_init(count, WIDTH, 1)
    batch.n_tokens = count
    np.ctypeslib.as_array(batch.embd, (count, WIDTH))[:] = noise(count, WIDTH)
    for n in range(count):
        batch.pos[n], batch.n_seq_id[n], batch.seq_id[n][0], batch.logits[n] = start + n, 1, 0, 0
    assert llama_cpp.llama_decode(llm.ctx, batch) == 0
    llama_cpp.llama_batch_free(batch)
    llm.input_ids[start : start + count] = 7
    llm.n_tokens += count


def load_another_models_state(llm, other):
    other.eval(llm.input_ids[: llm.n_tokens].tolist())
    llm.load_state(other.save_state())
    other.reset()


def attend_to_the_future(llm, other):
    llama_cpp.llama_set_causal_attn(llm.ctx, False)


@pytest.mark.parametrize(
    "edit",
    [
        shift,
        punch_a_hole,
        compress_positions,
        add_an_image,
        load_another_models_state,
        attend_to_the_future,
    ],
)
def test_an_edited_context_neither_publishes_nor_is_replaced(
    attached, serve, model, model_of, edit
):
    other = load(model_of(seed=1))

    def run(llm):
        llm.eval(PROMPT[:40])
        edit(llm, other)
        prompt = llm.input_ids[: llm.n_tokens].tolist() + PROMPT[40:]
        return prompt, answer(llm, prompt)

    prompt, edited = run(load(model))
    unedited = answer(load(model), prompt)
    assert edited != unedited
    for is_stored in (False, True):
        llm, cache = attached()
        assert run(llm)[1] == edited
        cache.flush()
        assert cache.usage.reasons and cache.usage.restored_tokens == 0
        result, usage = serve(prompt)
        assert result == unedited and bool(usage.restored_tokens) == is_stored


def test_a_reset_after_a_shift_caches_again(attached, serve):
    options = {"type_k": llama_cpp.GGML_TYPE_Q8_0}  # A shift by zero rounds these keys anew.
    expected, _ = serve(PROMPT, **options)
    llm, cache = attached(**options)
    llm.eval(prompt_of(40, seed=1))
    shift(llm, None)
    llm.reset()
    assert answer(llm, PROMPT) == expected and cache.usage.restored_tokens


def test_the_text_before_an_image_is_cached(attached, serve):
    llm, cache = attached()
    llm.eval(PROMPT[: 2 * STEP + 5])
    add_an_image(llm, None)
    llm.eval(PROMPT[:200])
    prompt = llm.input_ids[: llm.n_tokens].tolist()
    cache.flush()
    assert serve(prompt)[1].restored_tokens == 2 * STEP


def test_rejected_drafts_leave_no_trace(attached, model):
    options = {"draft_model": LlamaPromptLookupDecoding(1, 5), "logits_all": True}
    plain, (llm, cache) = load(model, **options), attached(**options)
    texts = [each(PROMPT, max_tokens=150, seed=1)["choices"] for each in (plain, llm)]
    assert texts[0] == texts[1]
    cache.flush()
    assert cache.usage.published_tokens == 8 * STEP

    longer = plain.input_ids[: 8 * STEP].tolist() + prompt_of(100, seed=1)
    again, cache = attached(**options)
    texts = [each(longer, max_tokens=20, seed=1, logprobs=3)["choices"] for each in (plain, again)]
    assert texts[0] == texts[1] and cache.usage.restored_tokens == 8 * STEP


def test_logprobs_of_the_answer_are_equal_after_a_restore(attached, serve, model):
    serve(PROMPT)
    plain, (llm, cache) = load(model, logits_all=True), attached(logits_all=True)
    options = {"max_tokens": 5, "temperature": 0, "logprobs": 3}
    assert llm(PROMPT, **options)["choices"] == plain(PROMPT, **options)["choices"]
    restored = cache.usage.restored_tokens
    assert restored and np.isnan(llm.scores[:restored]).all()
    assert np.array_equal(
        llm.scores[restored : llm.n_tokens], plain.scores[restored : llm.n_tokens]
    )


@pytest.mark.parametrize("is_unmarked", [False, True])
def test_requests_that_read_the_prompts_logits_compute_them(attached, model, is_unmarked):
    text, options = "0123456789" * 30, {"max_tokens": 2, "temperature": 0}
    plain, (llm, cache) = load(model, logits_all=True), attached(logits_all=True)
    if is_unmarked:
        cache.leave_scores_unmarked()
    expected = plain(text, echo=True, logprobs=1, **options)["choices"]
    llm(text, **options)
    cache.flush()
    llm.reset()
    llm(text, **options)
    assert cache.usage.restored_tokens
    assert np.isnan(llm._scores[:, 0]).sum() == (1 if is_unmarked else cache.usage.restored_tokens)
    assert llm(text, echo=True, logprobs=1, **options)["choices"] == expected

    tokens = llm.tokenize(text.encode())
    llm.reset()
    llm.eval(tokens)
    assert np.array_equal(llm.scores[: len(tokens)], plain.scores[: len(tokens)])
    assert "logits of every prompt token" in cache.usage.reasons[0]


def test_a_direct_generate_computes_the_scores_that_a_completion_restored(attached):
    prompt = prompt_of(300)
    for _ in range(2):
        llm, cache = attached(logits_all=True)
        llm(prompt, max_tokens=1)
        cache.flush()
    assert cache.usage.restored_tokens > 0
    answer(llm, [*prompt, 5, 6], 1)
    assert np.isfinite(llm.scores[: llm.n_tokens]).all()


def test_a_stream_that_outlives_its_context_publishes_nothing(attached, serve):
    llm, _ = attached()
    stream = llm.generate(prompt_of(300), temp=0)
    next(stream)
    llm._ctx.close()
    stream.close()
    llm.close()
    assert serve(prompt_of(300))[1].restored_tokens == 0
