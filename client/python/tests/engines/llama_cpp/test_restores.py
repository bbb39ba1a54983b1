"""A restore gives the logits of an uninterrupted run without kvtier, bit for bit."""

import llama_cpp
import numpy as np
import pytest
from llama_rig import STEP, answer, last_logits, load, prompt_of, quantize

from kvtier import Tier

Q8, Q4 = llama_cpp.GGML_TYPE_Q8_0, llama_cpp.GGML_TYPE_Q4_0
KV_KINDS = {
    "f16": {},
    "f16-flash": {"flash_attn": True},
    "q8_0-keys": {"type_k": Q8},
    "q8_0-flash": {"flash_attn": True, "type_k": Q8, "type_v": Q8},
    "q4_0-flash": {"flash_attn": True, "type_k": Q4, "type_v": Q4},
}


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("kind", KV_KINDS)
def test_logits_are_equal_from_ram_and_from_ssd_after_a_kill(
    serve, daemon, model_of, architecture, kind
):
    path, options, prompt = model_of(architecture), KV_KINDS[kind], prompt_of(1000)
    expected = answer(load(path, **options), prompt)

    result, usage = serve(prompt, path, **options)
    assert result == expected
    assert (usage.restored_tokens, usage.published_tokens, usage.reasons) == (0, 960, [])

    for tier in (Tier.RAM, Tier.SSD):
        result, usage = serve(prompt, path, **options)
        assert result == expected
        assert (usage.restored_tokens, usage.published_tokens, usage.reasons) == (928, 0, [])
        assert usage.hit_tokens_by_tier == {tier: 960}
        daemon.command("flush")
        daemon.start()


@pytest.mark.parametrize("weight_type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize(
    "options",
    [{}, {"flash_attn": True}, {"flash_attn": True, "n_batch": 384, "n_ubatch": 256}],
    ids=["plain", "flash", "short-passes"],
)
def test_logits_are_equal_wherever_the_prompt_ends(attached, model_of, weight_type, options):
    path, text = model_of(weight_type=weight_type), prompt_of(700)
    plain, (llm, cache) = load(path, **options), attached(path, **options)
    answer(llm, text[:640], 1)
    for length in (129, 192, 257, 511, 512, 513, 514, 519, 575, 576, 577, 641, 700):
        cache.flush()
        llm.reset()
        plain.reset()
        assert answer(llm, text[:length], 2) == answer(plain, text[:length], 2), length
        assert cache.usage.restored_tokens > length - STEP - 16


@pytest.mark.parametrize(("experts", "restored"), [(0, 448), (16, 256)])
def test_logits_are_equal_with_k_quants_and_experts(serve, model_of, tmp_path, experts, restored):
    """An expert's kernel depends on how many tokens of the pass are routed to it."""
    path = model_of(width=256, experts=experts, layers=4)
    path = quantize(path, tmp_path / "model.gguf", "Q5_K_M" if experts else "Q4_K_M")
    prompt, options = prompt_of(512), {"n_ubatch": 256}
    expected, _ = serve(prompt, path, **options)
    result, usage = serve(prompt, path, **options)
    assert result == expected == answer(load(path, **options), prompt)
    assert usage.restored_tokens == restored


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_random_requests_with_restarts_give_equal_logits(attached, daemon, model_of, architecture):
    """Prompts branch off one another, so restores land in contexts that were cut and extended."""
    path, random = model_of(architecture), np.random.default_rng(0)
    plain, (llm, cache) = load(path, n_ctx=1024), attached(path, n_ctx=1024)
    prompts, extended = [prompt_of(1000)], 0
    for number in range(1, 40):
        # A pass of one token rounds differently, so every prompt's length and branch are even.
        prompt = prompts[random.integers(len(prompts))][: 2 * random.integers(50, 500)]
        prompt += prompt_of(2 * random.integers((1002 - len(prompt)) // 2), seed=number)
        prompts.append(prompt)
        if number % 13 == 0:
            daemon.command("flush")
            daemon.start()
        assert answer(llm, prompt, 2) == answer(plain, prompt, 2), number
        cache.flush()
        extended += bool(cache.usage.live_tokens and cache.usage.restored_tokens)
    assert extended > 5 and cache.usage.reasons == []


def test_a_real_model_gives_equal_logits_and_a_sensible_answer(serve, smollm):
    plain = load(smollm)
    text = b"The wind blew over the hills all day. " * 16 + b"The capital of France is"
    prompt = plain.tokenize(text)
    expected = answer(plain, prompt)
    assert b"Paris" in plain.detokenize(expected.tokens)
    serve(prompt, smollm, count=1)
    result, usage = serve(prompt, smollm)
    assert result == expected and usage.restored_tokens >= STEP


def test_a_shared_system_prompt_is_stored_once(serve, model):
    system = prompt_of(10 * STEP + 5)
    serve(system + prompt_of(100, seed=1))
    other = system + prompt_of(100, seed=2)
    result, usage = serve(other)
    assert result == answer(load(model), other)
    assert (usage.restored_tokens, usage.published_tokens) == (10 * STEP, STEP)


def test_each_turn_stores_only_what_is_new_including_generated_tokens(attached):
    (llm, cache), conversation, stored = attached(), [], 0
    for turn in range(5):
        conversation += prompt_of(40, seed=turn)
        conversation += answer(llm, conversation, 100).tokens
        cache.flush()
        stored += cache.usage.published_tokens
        assert stored == (len(conversation) - 1) // STEP * STEP
        assert cache.usage.restored_tokens == 0


def test_another_process_continues_a_conversation_from_its_generated_tokens(serve, model):
    plain, first = load(model), prompt_of(100)
    reply = answer(plain, first, 4 * STEP - 99).tokens
    second = first + reply + prompt_of(90, seed=1)
    serve(first, count=len(reply))
    result, usage = serve(second)
    assert usage.restored_tokens == 4 * STEP
    assert result == answer(plain, second)


def test_a_restore_extends_what_the_context_still_has(attached, serve, model):
    system = prompt_of(200)
    wanted = system + prompt_of(500, seed=1)
    serve(wanted)
    plain, (llm, cache) = load(model), attached()
    for prompt in (system + prompt_of(312, seed=2), wanted):
        assert answer(llm, prompt) == answer(plain, prompt)
    assert (cache.usage.live_tokens, cache.usage.restored_tokens) == (200, 432)


def test_nothing_is_exported_between_tokens(attached):
    llm, cache = attached()
    exports = []
    answer(llm, prompt_of(200), 150, lambda _: exports.append(cache.usage.export_seconds))
    assert set(exports) == {0} and cache.usage.export_seconds > 0


def test_a_decoding_loop_of_ones_own_restores_and_publishes(attached, model):
    def run(llm):
        llm.eval(prompt_of(300))
        for _ in range(30):
            llm.eval([llm.sample(temp=0)])
        return last_logits(llm)

    expected = run(load(model))
    for restored, published in ((0, 320), (224, 0)):
        llm, cache = attached()
        assert run(llm) == expected
        cache.flush()
        assert (cache.usage.restored_tokens, cache.usage.published_tokens) == (restored, published)


def test_a_full_context_is_published_and_restored(serve, model_of):
    path, prompt = model_of("gemma2"), prompt_of(512)
    assert serve(prompt, path, count=1, n_ctx=512)[1].published_tokens == 512
    result, usage = serve(prompt, path, count=1, n_ctx=512)
    assert result == answer(load(path, n_ctx=512), prompt, 1) and usage.restored_tokens == 448


def test_a_prefix_of_many_transfers_is_restored(serve, model, monkeypatch):
    monkeypatch.setattr("kvtier.llama_cpp._link._BATCH_BYTES", 200_000)
    prompt = prompt_of(1500)
    assert serve(prompt)[1].published_tokens == 1472
    result, usage = serve(prompt)
    assert result == answer(load(model), prompt) and usage.restored_tokens == 1424


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("mamba", {}, "recurrent layers"),
        ("lfm2", {}, "recurrent layers"),
        ("gemma2", {"swa_full": False}, "swa_full=False"),
        ("gemma2", {"settings": {"tokens_per_segment": 256}}, "set tokens_per_segment to 128"),
        ("llama", {"embedding": True}, "embedding=True"),
        ("llama", {"attention_type": llama_cpp.LLAMA_ATTENTION_TYPE_NON_CAUSAL}, "not a causal"),
    ],
)
def test_a_model_without_ranges_gets_a_message_and_a_cold_prefill(
    attached, model_of, caplog, architecture, options, message
):
    path, prompt = model_of(architecture), prompt_of(400)
    for _ in range(2):
        llm, cache = attached(path, **options)
        assert answer(llm, prompt) == answer(load(path, **options), prompt)
        cache.flush()
        assert cache.usage.restored_tokens == cache.usage.published_tokens == 0
        assert message in cache.unsupported and message in caplog.text
