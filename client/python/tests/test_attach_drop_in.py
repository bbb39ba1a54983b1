"""An attached model behaves as it did before, whatever is done with it."""

import copy
import gc
import inspect
import io
import pickle
import shutil
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from attached import STEP, Twins, assert_same, next_turn, other_prompt, padded
from tiny_models import GREEDY, prompt, save_with_tokenizer, tiny

import kvtier
from kvtier.transformers import attach, detach


def test_arguments_work_by_position_and_by_name(client):
    twins = Twins(client, keep_last=False)
    twins.generate(prompt(20))
    config = transformers.GenerationConfig(max_new_tokens=5, do_sample=True)
    processors = transformers.LogitsProcessorList([transformers.TopKLogitsWarper(3)])
    criteria = transformers.StoppingCriteriaList([transformers.MaxTimeCriteria(1e6)])
    mask = torch.ones(1, 20, dtype=torch.bool)
    for args, kwargs in [
        ((prompt(20),), {}),
        ((prompt(20).int(),), {"max_length": 25}),
        ((), {"inputs": prompt(20), "attention_mask": None, "past_key_values": None}),
        ((None,), {"input_ids": prompt(20), "attention_mask": mask, "inputs_embeds": None}),
        ((prompt(20), config, processors, criteria), {}),
    ]:
        outputs = []
        for model in (twins.model, twins.plain):
            torch.manual_seed(3)
            outputs.append(model.generate(*args, **kwargs))
        assert_same(*outputs)
        assert twins.usage.restored_tokens == 16
    assert len(criteria) == 1
    assert inspect.signature(twins.model.generate) == inspect.signature(twins.plain.generate)


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((prompt(20),), {"inputs": prompt(20)}),
        ((prompt(20),), {"input_ids": prompt(20)}),
        ((prompt(20),), {"no_such_option": 1}),
        ((prompt(20).tolist(),), {}),
        ((-prompt(20),), {}),
        ((prompt(20) + 300,), {}),
        ((prompt(20),), {"max_new_tokens": 0}),
        ((prompt(20),), {"max_new_tokens": "4"}),
        ((prompt(20),), {"num_beams": "2"}),
        ((prompt(20),), {"num_return_sequences": 2}),
        ((prompt(20),), {"past_key_values": ((), ())}),
    ],
)
def test_a_wrong_call_raises_what_it_always_did(client, args, kwargs):
    twins = Twins(client)
    twins.generate(prompt(20))
    with pytest.raises(Exception) as plain:
        twins.plain.generate(*args, **kwargs)
    with pytest.raises(plain.type) as attached:
        twins.model.generate(*args, **kwargs)
    assert str(attached.value) == str(plain.value)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"inputs_embeds": torch.ones(1, 20, 32)}, "inputs_embeds"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 20, 32)}, "inputs_embeds"),
        ({"input_ids": None, "bos_token_id": 1}, "not a tensor"),
        ({"position_ids": torch.arange(20)[None] * 2}, "position_ids"),
        ({"is_causal": False}, "is_causal"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"use_cache": False}, "use_cache"),
        ({"cache_implementation": "static", "disable_compile": True}, "static"),
        ({"past_key_values": transformers.StaticCache(tiny().config, 30)}, "StaticCache"),
        ({"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens"),
        ({"assistant_model": tiny()}, "assistant_model"),
        ({"prefill_chunk_size": 8}, "prefill_chunk_size"),
        ({"pad_token_id": prompt(20)[0, 3].item()}, "attention_mask"),
    ],
)
def test_a_call_that_cannot_be_cached_runs_plainly_and_says_why_once(
    client, caplog, options, reason
):
    twins = Twins(client)
    twins.generate(prompt(20))
    for _ in range(2):
        twins.generate(**{"input_ids": prompt(20), **copy.deepcopy(options)})
        assert (twins.usage.restored_tokens, twins.usage.published_tokens) == (0, 0)
        assert reason in twins.usage.reasons[0]
    assert caplog.text.count(twins.usage.reasons[0]) == 1


def test_only_the_new_tokens_with_a_filled_cache_run_plainly(client):
    twins = Twins(client)
    output = twins.generate(prompt(20))
    cache = output["cache" if "cache" in output else "past_key_values"]
    twins.generate(prompt(30), attention_mask=torch.ones(1, 53), past_key_values=cache)
    assert (twins.passes[0], twins.usage.published_tokens) == (30, 0)


def t5():
    config = transformers.T5Config(
        vocab_size=300, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config).eval()


def prompt_tuned():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(tiny(), config).eval()


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: tiny("lfm2", layer_types=["conv", "full_attention"]), "LinearAttention|Lfm2"),
        (lambda: tiny("openai-gpt"), "OpenAIGPT|use_cache"),
        (lambda: tiny(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        (lambda: tiny(is_causal=False), "attend to later"),
        # With weights so small, running the model does not show it.
        (lambda: tiny(is_causal=False, initializer_range=1e-4), "attend to later"),
        (
            lambda: tiny("gemma2", use_bidirectional_attention=True, initializer_range=1e-4),
            "attend to later",
        ),
        (lambda: tiny().train(), "training mode"),
        (t5, "EncoderDecoderCache"),
        (prompt_tuned, "prepare_inputs_for_generation"),
    ],
)
def test_a_model_that_cannot_be_cached_generates_as_before(client, build, reason):
    model = build()
    expected = model.generate(prompt(20), max_new_tokens=4)
    attachment = attach(model, client, tokens_per_segment=STEP)
    for _ in range(2):
        assert torch.equal(model.generate(prompt(20), max_new_tokens=4), expected)
        assert any(word in attachment.usage.reasons[0] for word in reason.split("|"))


def test_caching_starts_when_training_ends(client):
    twins = Twins(client, tiny().train())
    twins.model.eval()
    twins.plain.eval()
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]


def test_padding_is_not_cached_where_it_can_change_the_kv(client):
    twins = Twins(client, tiny("bloom"))
    twins.generate(**padded(prompt(30), prompt(20)))
    assert "depend on the padding" in twins.usage.reasons[0]
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]


@pytest.mark.parametrize("attach_first", [False, True])
def test_peft_adapters_are_told_apart_and_a_choice_for_one_call_runs_plainly(client, attach_first):
    def with_lora(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(model, config).eval()

    twins = Twins(client, tiny() if attach_first else with_lora(tiny()))
    if attach_first:
        twins.model, twins.plain = with_lora(twins.model), with_lora(twins.plain)
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]
    with twins.model.disable_adapter(), twins.plain.disable_adapter():
        assert twins.restored(prompt(20)) == 0
    twins.generate(prompt(20), adapter_names=["__base__"])
    assert "PEFT chooses" in twins.usage.reasons[0]
    assert twins.restored(prompt(20)) == 16


@pytest.fixture
def folder(tmp_path):
    save_with_tokenizer(tmp_path / "model")
    return tmp_path / "model"


def test_a_streamer_gets_the_prompt_and_each_token_from_another_thread(client, folder):
    twins = Twins(client)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def stream(model):
        streamer = transformers.TextIteratorStreamer(tokenizer, timeout=60)
        options = {"inputs": prompt(20), "streamer": streamer, "max_new_tokens": 9}
        thread = threading.Thread(target=model.generate, kwargs=options)
        thread.start()
        pieces = list(streamer)
        thread.join()
        return pieces

    for restored in (0, 19):
        assert stream(twins.model) == stream(twins.plain)
        assert twins.usage.restored_tokens == restored


def test_a_pipeline_answers_texts_chats_and_batches_as_before(client, folder):
    pipe = transformers.pipeline("text-generation", str(folder), device="cpu")
    pipe.tokenizer.chat_template = "{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}"
    pipe.tokenizer.pad_token, pipe.tokenizer.padding_side = "!", "left"
    system = {"role": "system", "content": "Answer in the manner of a lighthouse keeper."}
    chats = [[system, {"role": "user", "content": text}] for text in ("Hello", "Which ship?")]
    calls = [
        (
            "A text that spans several segments.",
            {"return_full_text": False},
        ),
        (chats[0], {}),
        (chats, {"batch_size": 2}),
        (chats, {"batch_size": 2, "do_sample": True, "num_return_sequences": 2}),
    ]

    def ask(inputs, options):
        torch.manual_seed(2)
        return pipe(inputs, **{"max_new_tokens": 6, "do_sample": False, **options})

    expected = [ask(*call) for call in calls]
    attachment = attach(pipe.model, client, tokens_per_segment=STEP)
    for call, answer in zip(calls, expected, strict=True):
        assert [ask(*call), ask(*call)] == [answer, answer]
        assert attachment.usage.restored_tokens >= attachment.usage.prompt_tokens - 2 * STEP
    with pytest.raises(TypeError, match="`model` of a pipeline"):
        attach(pipe, client)


def test_the_same_weights_hit_under_any_path_and_after_a_save(client, folder, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    twins = Twins(client, keep_last=False)
    twins.generate(prompt(20))
    twins.model.save_pretrained(tmp_path / "saved")
    assert twins.restored(prompt(20)) == 16
    shutil.copytree(folder, tmp_path / "moved")
    for path in (folder, f"{folder}/", tmp_path / "moved", tmp_path / "saved"):
        assert Twins(client, load(path)).restored(prompt(20)) == 16


def test_a_named_revision_belongs_to_its_model(client, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "other")
    load = transformers.AutoModelForCausalLM.from_pretrained
    paths = (folder, f"{folder}/", tmp_path / "other")
    found = [Twins(client, load(path), weights="main").restored(prompt(20)) for path in paths]
    assert found == [0, 16, 0]


def test_threads_share_one_attached_model(client):
    twins = Twins(client)

    def chat(number):
        turn, restored = torch.cat([prompt(16), other_prompt(40)[:, number:]], dim=1), 0
        for _ in range(4):
            output = twins.model.generate(turn, **GREEDY)
            assert_same(output, twins.plain.generate(turn, **GREEDY))
            restored += twins.usage.restored_tokens
            turn = next_turn(output)
        return restored

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(chat, range(8)))


def test_inference_mode_and_a_compiled_wrapper_are_cached(client):
    twins = Twins(client)
    with torch.inference_mode():
        cache = transformers.DynamicCache()
        output = twins.generate(prompt(20), past_key_values=cache)
    assert twins.restored(next_turn(output)) == 23
    compiled = torch.compile(tiny(), backend="eager")
    attachment = attach(compiled, client, tokens_per_segment=STEP)
    compiled.generate(prompt(20), max_new_tokens=1)
    assert attachment.usage.restored_tokens == 16


def test_attaching_again_replaces_and_detaching_leaves_no_trace(client):
    twins = Twins(client)
    twins.generate(prompt(20))
    first, stored = twins.attachment, twins.model.generate
    twins.attachment = attach(twins.model, client, tokens_per_segment=STEP, tenant="other")
    first.detach()
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]
    for _ in range(2):
        detach(twins.model)
    assert vars(twins.model).keys() == vars(twins.plain).keys()
    assert_same(stored(prompt(20), **GREEDY), twins.plain.generate(prompt(20), **GREEDY), True)
    with attach(twins.model, client):
        assert twins.model.generate.__func__ is not transformers.GenerationMixin.generate
        assert twins.plain.generate.__func__ is transformers.GenerationMixin.generate
        assert type(twins.model).generate is transformers.GenerationMixin.generate
    assert twins.model.generate.__func__ is transformers.GenerationMixin.generate
    assert client.check_daemon() is None


def test_a_generate_of_the_users_own_is_called_plainly_and_given_back(client):
    model = tiny()
    own = model.generate = lambda *args, **kwargs: (args, kwargs)
    with attach(model, client, tokens_per_segment=STEP):
        tokens = prompt(20)
        assert model.generate(tokens, max_new_tokens=3) == ((tokens,), {"max_new_tokens": 3})
    assert model.generate is own


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    assert b"kvtier" not in file.getvalue()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save],
)
def test_a_copy_generates_plainly_with_its_own_weights_and_can_be_attached(client, duplicate):
    twins = Twins(client)
    twins.generate(prompt(20))
    twin, changed = duplicate(twins.model), tiny()
    assert Twins(client, duplicate(twins.model)).restored(prompt(20)) == 16
    for model in (twin, changed):
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
    assert_same(twin.generate(prompt(20), **GREEDY), changed.generate(prompt(20), **GREEDY), True)
    assert twins.restored(prompt(20)) == 19


@pytest.mark.parametrize("case", ["cached", "refused", "no daemon"])
def test_del_frees_an_attached_model_at_once(client, daemon, case):
    model = tiny().train(case == "refused")
    attachment = attach(model, client, tokens_per_segment=STEP)
    if case == "no daemon":
        daemon.kill()
    gc.disable()
    try:
        for tokens in (prompt(20), other_prompt(20), prompt(30), prompt(40)):
            model.generate(tokens, max_new_tokens=2)
        assert bool(attachment.usage.restored_tokens) == (case == "cached")
        weight = weakref.ref(model.model.embed_tokens.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()
    assert not attachment._kept
    attachment.detach()


def test_a_stored_generate_keeps_its_model_alive_as_a_method_does(client):
    model = tiny()
    attachment, generate = attach(model, client, tokens_per_segment=STEP), model.generate
    del model
    assert_same(generate(prompt(20), **GREEDY), tiny().generate(prompt(20), **GREEDY), True)
    assert attachment.usage.published_tokens == 16


def test_a_subclass_is_cached_unless_it_has_a_generate_of_its_own(client):
    class Same(transformers.LlamaForCausalLM):
        pass

    class Own(Same):
        def generate(self, *args, **kwargs):
            return super().generate(*args, **kwargs)

    for kind, published in {transformers.LlamaForCausalLM: 16, Same: 16, Own: 0}.items():
        twins = Twins(client, kind(tiny().config).eval())
        twins.generate(prompt(20))
        assert twins.usage.published_tokens == published
    assert "`generate` of its own" in twins.usage.reasons[0]


def test_false_is_accepted_where_it_is_the_default(client):
    twins = Twins(client)
    options = {"synced_gpus": False, "trust_remote_code": False, "output_attentions": False}
    assert [twins.restored(prompt(20), **options) for _ in range(2)] == [0, 19]


def test_it_works_without_a_daemon_and_finds_one_that_starts_later(daemon, monkeypatch, caplog):
    daemon.kill()
    monkeypatch.setenv("KVTIER_RUNTIME_DIR", str(daemon.runtime_dir))
    twins = Twins(None)
    with twins.attachment:
        for _ in range(2):
            twins.generate(prompt(20))
            assert (twins.passes[0], len(twins.usage.reasons)) == (20, 1)
        assert caplog.text.count("no daemon is running") == 1
        daemon.start()
        assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]


@pytest.mark.parametrize("moment", ["restore", "store", "decode"])
def test_a_daemon_killed_in_the_middle_changes_no_answer(client, daemon, monkeypatch, moment):
    twins = Twins(client, keep_last=False)
    twins.generate(prompt(20))
    daemon.command("flush")

    def kill_then(work):
        return lambda *args, **kwargs: daemon.kill() or work(*args, **kwargs)

    with monkeypatch.context() as patch:
        if moment == "decode":
            owner, moment = kvtier.transformers._token_log, "finish_work"
        else:
            owner = client
        patch.setattr(owner, moment, kill_then(getattr(owner, moment)))
        twins.generate(prompt(40))
    assert (len(twins.usage.reasons), twins.usage.published_tokens) == (1, 0)
    daemon.start()
    assert twins.restored(prompt(40)) == 16


def test_a_frozen_daemon_costs_a_batch_one_timeout(client, daemon):
    twins = Twins(client)
    batch = padded(*(prompt(20 + number) for number in range(8)))
    twins.generate(**batch)
    daemon.freeze()
    started = time.monotonic()
    twins.generate(**batch)
    assert time.monotonic() - started < 10
    assert twins.usage.reasons == ["the daemon did not answer in time"]
    daemon.thaw()
    assert twins.restored(**batch) > 0
