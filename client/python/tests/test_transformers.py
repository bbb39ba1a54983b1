"""The adapter's rules, on tiny models. test_pretrained.py has the proof on a real one."""

import functools
import time
import urllib.request
from unittest import mock

import peft
import pytest
import torch
import transformers
from support import damage
from tiny_models import ARCHITECTURES, GREEDY, forward_passes, prompt, run, tiny

import kvtier
from kvtier._engines import checksum
from kvtier._open_namespaces import OpenNamespaces
from kvtier.transformers import (
    PrefixCache,
    UnsupportedError,
    _fingerprint,
    only_observes,
    prefix_cache,
)

STEP = 8


def adapter(model, client, **options):
    return PrefixCache(model, client, tokens_per_segment=STEP, **options)


@pytest.fixture
def nobody(tmp_path):
    with kvtier.Client(tmp_path) as client:
        yield client


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_hits_around_segment_ends_change_no_bit_and_leave_a_token(model_type, client, nobody):
    model = tiny(model_type, **ARCHITECTURES[model_type])
    cache, uncached = adapter(model, client), adapter(model, nobody)
    cache.prefill(prompt(32))
    for length, restored in {1: 0, 7: 0, 8: 7, 9: 8, 23: 16, 24: 23, 32: 31, 51: 32}.items():
        logits, evaluated, usage = run(cache, model, length)
        assert (usage.restored_tokens, evaluated) == (restored, length - restored)
        assert torch.equal(logits, run(uncached, model, length)[0])
        one_shot = model.generate(prompt(length), **GREEDY)
        torch.testing.assert_close(logits, torch.stack(one_shot.logits), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_long_passes_take_a_miss_at_once_and_a_repeat_changes_no_bit(model_type, client):
    model = tiny(model_type, **ARCHITECTURES[model_type])
    cache = adapter(model, client, reproducible=False)
    for length, passes in {32: [32, 1], 61: [24, 5]}.items():
        with forward_passes(model) as sizes:
            logits, _, usage = run(cache, model, length)
        assert (sizes[:2], usage.published_tokens) == (passes, passes[0])
        again, evaluated, _ = run(cache, model, length)
        assert evaluated == passes[1]
        assert torch.equal(again, logits)
        one_shot = model.generate(prompt(length), **GREEDY)
        torch.testing.assert_close(logits, torch.stack(one_shot.logits), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["hook", "global hook", "patched module", "patched class"])
def test_a_model_that_the_users_code_steers_neither_restores_nor_publishes(client, kind, request):
    model = tiny()
    cache, mlp = adapter(model, client), model.model.layers[0].mlp
    assert cache.prefill(prompt(17)).usage.published_tokens == 16

    def steer(module, inputs, output):
        return output + 1 if module is mlp else None

    def steered(forward):
        return functools.wraps(forward)(lambda *inputs: forward(*inputs) + 1)

    if kind == "hook":
        undo = mlp.register_forward_hook(steer).remove
    elif kind == "global hook":
        undo = torch.nn.modules.module.register_module_forward_hook(steer).remove
    else:
        owner = mlp if kind == "patched module" else type(mlp)
        patch = mock.patch.object(owner, "forward", steered(owner.forward))
        patch.start()
        undo = patch.stop
    request.addfinalizer(undo)
    usage = cache.prefill(prompt(25)).usage
    assert (usage.restored_tokens, usage.published_tokens) == (0, 0)
    assert "only_observes" in usage.reasons[0]
    assert adapter(model, client, weights="steered").prefill(prompt(25)).usage.published_tokens
    undo()
    assert cache.prefill(prompt(25)).usage.restored_tokens == 16


def test_kv_of_long_passes_never_reaches_a_reproducible_cache(client):
    model = tiny()
    assert adapter(model, client, reproducible=False).prefill(prompt(20)).usage.published_tokens
    assert adapter(model, client).prefill(prompt(20)).usage.restored_tokens == 0


@pytest.mark.parametrize(("reproducible", "passes"), [(True, [8] * 5), (False, [16, 16, 8])])
def test_a_long_rest_is_computed_and_published_in_runs(client, monkeypatch, reproducible, passes):
    monkeypatch.setattr(prefix_cache, "_RUN_TOKENS", 2 * STEP)
    model = tiny("gemma2", **ARCHITECTURES["gemma2"])
    cache = adapter(model, client, reproducible=reproducible)
    cache.prefill(prompt(9))
    with forward_passes(model) as sizes:
        logits, _, usage = run(cache, model, 48)
    assert (sizes[: -len(logits)], usage.published_tokens) == (passes, 40)
    again, evaluated, _ = run(cache, model, 48)
    assert evaluated == 1
    assert torch.equal(again, logits)


@pytest.mark.parametrize(("length", "restored"), [(17, 8), (41, 0)])
def test_damage_in_a_window_never_restores_a_window_with_a_hole(client, daemon, length, restored):
    model = tiny("gemma2", **ARCHITECTURES["gemma2"])
    cache = adapter(model, client)
    expected = run(cache, model, length)[0]
    last_keys = cache.prefill(prompt(length)).cache.layers[0].keys[0, 0, -1]
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, last_keys.numpy().tobytes())
    daemon.start()
    logits, evaluated, usage = run(cache, model, length)
    assert (evaluated, usage.reasons) == (length - restored, ["the restore ended early: DAMAGED"])
    assert torch.equal(logits, expected)
    assert run(cache, model, length)[1] == 1


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}]
)
def test_beams_and_samples_match_the_models_own(client, options):
    model = tiny()
    cache = adapter(model, client)
    cache.prefill(prompt(20))
    torch.manual_seed(5)
    output, usage = cache.generate(prompt(20), max_new_tokens=6, **options)
    torch.manual_seed(5)
    assert torch.equal(output, model.generate(prompt(20), max_new_tokens=6, **options))
    assert usage.restored_tokens == 16


def with_lora(model, seed=1):
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=2, target_modules=["k_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config).eval()


def nudge_one_weight(model):
    model.model.layers[0].self_attn.k_proj.weight.data[3, 3] += 1e-6


def swap_rows(model):
    weight = model.model.layers[0].self_attn.k_proj.weight
    weight.data = weight.data.flip(0)


def swap_rows_in_place(model):
    weight = model.model.layers[0].self_attn.k_proj.weight.detach().numpy()
    weight[[0, 1]] = weight[[1, 0]]


def swap_contents_of_tensors(model):
    first, second = (layer.self_attn.k_proj.weight.data for layer in model.model.layers)
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)


@pytest.mark.parametrize(
    "change",
    [
        nudge_one_weight,
        swap_rows,
        swap_rows_in_place,
        swap_contents_of_tensors,
        with_lora,
        lambda model: with_lora(model).merge_and_unload(),
        lambda model: model.to(torch.bfloat16),
        lambda model: model.set_attn_implementation("eager"),
        lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    ],
)
def test_a_change_to_the_model_between_requests_gives_a_miss(client, change):
    model = tiny()
    cache = adapter(model, client)
    assert [cache.prefill(prompt(20)).usage.restored_tokens for _ in range(2)] == [0, 16]
    change(model)
    assert [cache.prefill(prompt(20)).usage.restored_tokens for _ in range(2)] == [0, 16]


def test_tying_a_weight_to_another_tensor_gives_a_miss(client):
    model = tiny(num_hidden_layers=3)
    first, second, third = (layer.self_attn.k_proj for layer in model.model.layers)
    third.weight = first.weight
    cache = adapter(model, client)
    cache.prefill(prompt(20))
    third.weight = second.weight
    assert [cache.prefill(prompt(20)).usage.restored_tokens for _ in range(2)] == [0, 16]


def test_kv_of_weights_that_changed_during_the_prefill_is_not_published(client):
    model = tiny()
    cache = adapter(model, client)
    passes = []

    def edit_before_second_pass(*_):
        passes.append(None)
        if len(passes) == 2:
            swap_rows_in_place(model)

    with model.register_forward_pre_hook(only_observes(edit_before_second_pass)):
        usage = cache.prefill(prompt(20)).usage
    assert (usage.published_tokens, usage.reasons) == (0, ["the model changed during the prefill"])
    for weights in (tiny(), model):
        assert adapter(weights, client).prefill(prompt(20)).usage.restored_tokens == 0


def test_weights_are_read_only_to_restore_and_to_publish(client, nobody, monkeypatch):
    model = tiny()
    cache, uncached = adapter(model, client), adapter(model, nobody)
    counted = mock.Mock(wraps=checksum.checksum)
    monkeypatch.setattr(_fingerprint, "checksum", counted)

    def reads(cache, length):
        counted.reset_mock()
        run(cache, model, length)
        return counted.call_count

    assert [reads(uncached, 60), reads(cache, STEP - 1)] == [0, 0]
    assert [reads(cache, 60), reads(cache, 60)] == [2, 1]
    swap_rows_in_place(model)
    assert reads(cache, STEP - 1) == 0
    assert run(cache, model, 60)[2].restored_tokens == 0


def test_an_adapter_is_known_by_its_content_scale_and_state(client):
    def restored(model):
        return adapter(model, client).prefill(prompt(20)).usage.restored_tokens

    model = with_lora(tiny())
    assert [restored(model), restored(with_lora(tiny()))] == [0, 16]
    assert restored(with_lora(tiny(), seed=2)) == 0
    with model.disable_adapter():
        assert restored(model) == 0
    with peft.helpers.rescale_adapter_scale(model, 0.5):
        assert restored(model) == 0
    assert run(adapter(model, client), model, 20)[1] == 4


def test_salt_tenant_autocast_and_named_weights_keep_prompts_apart(client):
    def restored(salt="", **options):
        return (
            adapter(tiny(), client, **options).prefill(prompt(20), salt=salt).usage.restored_tokens
        )

    for expected in (0, 16):
        found = [restored(), restored("x"), restored(tenant="x"), restored(weights="x")]
        with torch.autocast("cpu", torch.bfloat16):
            assert [*found, restored()] == [expected] * 5


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: tiny("lfm2", layer_types=["conv", "full_attention"]), "LinearAttentionLayer|Lfm2"),
        (lambda: tiny("openai-gpt"), "OpenAIGPTLMHeadModel"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "'dynamic'"),
        (lambda: tiny().train(), r"model\.eval\(\)"),
        (lambda: tiny().to("meta"), "weights="),
        (
            lambda: transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=9, d_model=8, d_ff=8, num_layers=1)
            ),
            "EncoderDecoderCache",
        ),
        (
            lambda: peft.get_peft_model(
                tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
            ),
            "PromptTuningConfig",
        ),
    ],
)
def test_a_model_that_cannot_be_restored_exactly_is_refused_by_name(nobody, build, name):
    with pytest.raises(UnsupportedError, match=name):
        adapter(build(), nobody)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"cache_implementation": "static"}, "'static'"),
        ({"generation_config": transformers.GenerationConfig(use_cache=False)}, "use_cache"),
        ({"pixel_values": torch.zeros(1)}, "pixel_values"),
        ({"inputs_embeds": torch.zeros(1), "mm_uuids": ["cat"]}, "inputs_embeds, mm_uuids"),
        ({"attention_mask": torch.arange(9)[None]}, "attention_mask"),
        ({"input_ids": prompt(9).repeat(2, 1)}, r"\(2, 9\)"),
    ],
)
def test_a_request_that_cannot_be_restored_exactly_is_refused_by_name(nobody, options, name):
    with pytest.raises(UnsupportedError, match=name):
        adapter(tiny(), nobody).generate(**{"input_ids": prompt(9), **options})


@pytest.mark.parametrize("opened", [False, True])
def test_a_frozen_daemon_costs_one_timeout_and_hits_return_when_it_wakes(client, daemon, opened):
    model = tiny()
    cache = adapter(model, client)
    expected = run(cache if opened else adapter(model, client), model, 100)[0]
    daemon.freeze()
    started = time.monotonic()
    logits, evaluated, usage = run(cache, model, 100)
    assert time.monotonic() - started < 10
    assert (evaluated, usage.reasons) == (100, ["the daemon did not answer in time"])
    assert torch.equal(logits, expected)
    daemon.thaw()
    assert run(cache, model, 100)[1] == 4


def test_after_an_invalidation_the_adapter_misses_and_recovers_by_itself(client, daemon):
    model = tiny()
    cache = adapter(model, client)
    cache.prefill(prompt(20))
    daemon.command("invalidate", "LlamaForCausalLM", "--yes")
    assert [run(cache, model, 20)[1] for _ in range(3)] == [20, 20, 4]


def test_a_refused_namespace_costs_a_prefill_and_is_opened_again(client, monkeypatch):
    model = tiny()
    cache = adapter(model, client)
    refusal = kvtier.CacheError(kvtier.Code.RESOURCE_EXHAUSTED, "no room for a namespace")
    with monkeypatch.context() as patch:
        patch.setattr(OpenNamespaces, "_send_open", mock.Mock(side_effect=refusal))
        logits, evaluated, usage = run(cache, model, 20)
    assert (evaluated, usage.reasons) == (20, ["no room for a namespace"])
    assert [run(cache, model, 20)[1] for _ in range(2)] == [20, 4]
    assert torch.equal(run(cache, model, 20)[0], logits)


def test_the_requests_timings_reach_the_daemons_metrics(start_daemon):
    daemon = start_daemon("--metrics", "127.0.0.1:0")
    with kvtier.Client(daemon.runtime_dir) as client:
        model = tiny()
        usages = [run(adapter(model, client), model, length)[2] for length in (20, 36)]
    status = daemon.command("status")
    assert status["suffix_prefill_tokens"] == 20 + 36 - 16
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    lines = direct.open(f"http://{status['metrics_address']}/metrics").read().decode().splitlines()
    metrics = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    assert float(metrics["kvtier_ttft_seconds_count"]) == 2
    total = sum(usage.ttft_seconds for usage in usages)
    assert float(metrics["kvtier_ttft_seconds_sum"]) == pytest.approx(total, abs=1e-4)
