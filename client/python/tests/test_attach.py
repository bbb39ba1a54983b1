"""What an attached model restores and publishes. Every call is compared with plain generation."""

import copy
import inspect
from unittest import mock

import pytest
import torch
import transformers
from attached import STEP, Twins, next_turn, other_prompt, padded
from support import damage
from tiny_models import ARCHITECTURES, prompt, tiny

import kvtier
from kvtier._engines import checksum
from kvtier.transformers import PrefixCache, _fingerprint, _turn, only_observes

CACHE = "cache" if "cache" in inspect.signature(tiny().forward).parameters else "past_key_values"


@pytest.fixture(params=ARCHITECTURES)
def model(request):
    return tiny(request.param, **ARCHITECTURES[request.param])


@pytest.fixture(params=["llama", "gemma2"])
def two_kinds(request):
    return tiny(request.param, **ARCHITECTURES[request.param])


def test_a_miss_runs_the_plain_passes_and_hits_end_at_any_length(client, model):
    twins = Twins(client, model, keep_last=False)
    assert twins.restored(prompt(34)) == 0
    assert (twins.passes, twins.usage.published_tokens) == ([34, 1, 1, 1], 32)
    for length, restored in {1: 0, 7: 0, 8: 7, 9: 8, 23: 16, 24: 23, 32: 31, 51: 32}.items():
        assert twins.restored(prompt(length)) == restored
        assert twins.passes[0] == length - restored


def test_generated_tokens_are_published_for_other_processes(client, model):
    reader = Twins(client, copy.deepcopy(model), keep_last=False)
    writer = Twins(client, model)
    turn = prompt(5)
    for _ in range(3):  # Later turns publish segments that began in the turn before.
        output = writer.generate(turn, max_new_tokens=22)
        turn = next_turn(output)
        computed = output.sequences.shape[1] - 1
        assert reader.restored(turn, max_new_tokens=1) == computed // STEP * STEP


def test_the_next_turn_computes_only_its_new_tokens(client, model):
    twins = Twins(client, model)
    output = twins.generate(prompt(21))
    for added in (3, 1, 30, 2):
        assert twins.restored(next_turn(output, added)) == output.sequences.shape[1] - 1
        assert (twins.passes[0], twins.usage.hit_tokens_by_tier) == (added + 1, {})
        output = twins.output


@pytest.mark.parametrize("shared", [9, 30, 55, 59])
def test_an_edited_history_resumes_no_later_than_the_edit(client, model, shared):
    twins = Twins(client, model)
    twins.generate(prompt(60))
    restored = twins.restored(torch.cat([prompt(shared), other_prompt(5)], dim=1))
    assert restored in (shared, shared // STEP * STEP)


def test_a_longer_stored_prefix_wins_over_the_previous_call(client):
    twins = Twins(client)
    twins.generate(prompt(20))
    Twins(client).generate(prompt(50))
    assert twins.restored(prompt(50)) == 48


def test_a_chat_fills_a_daemon_that_has_lost_its_start(start_daemon):
    daemon = start_daemon()
    with kvtier.Client(daemon.runtime_dir) as client:
        twins = Twins(client)
        turn = next_turn(twins.generate(prompt(30)))
        daemon.start()
        assert client.check_daemon() is None
        assert (twins.restored(turn), twins.usage.published_tokens) == (33, 40)
        assert Twins(client).restored(turn) == 32


def test_a_long_rest_after_a_hit_is_computed_in_passes(client, two_kinds, monkeypatch):
    monkeypatch.setattr(_turn, "_PASS_TOKENS", 20)
    twins = Twins(client, two_kinds, keep_last=False)
    twins.generate(prompt(9))
    assert twins.restored(prompt(61), num_beams=2) == 8
    assert twins.passes[:4] == [20, 20, 13, 1]
    assert twins.restored(prompt(61)) == 56


def test_a_left_padded_batch_shares_segments_with_single_prompts(client, model):
    twins = Twins(client, model, keep_last=False)
    prompts = [prompt(43), other_prompt(30), prompt(3)]
    assert twins.restored(**padded(*prompts), max_new_tokens=12) == 0
    sequences = twins.output.sequences
    assert twins.restored(**padded(*prompts)) == 37 + 24  # The second row ends the hit.
    assert twins.passes[0] == 6
    for row, tokens in zip(sequences, prompts, strict=True):
        alone = row[None, 43 - tokens.shape[1] :]
        assert twins.restored(alone) == (alone.shape[1] - 1) // STEP * STEP


def test_segments_that_a_batch_completes_after_a_hit_are_right(client, model):
    twins = Twins(client, model, keep_last=False)
    twins.generate(**padded(prompt(60), other_prompt(17)))
    prompts = [prompt(70), other_prompt(67)]
    assert twins.restored(**padded(*prompts)) == 19 + 16
    assert [twins.restored(each) for each in prompts] == [64, 64]


def test_a_right_padded_batch_caches_only_what_precedes_the_padding(client, model):
    twins = Twins(client, model, keep_last=False)
    batch = padded(prompt(43), other_prompt(21), side="right")
    assert twins.restored(**batch, max_new_tokens=8) == 0
    assert twins.usage.published_tokens == 48 + 16
    slides = any(transformers.DynamicCache(config=model.config).is_sliding)
    assert twins.restored(**batch) == (0 if slides else 2 * 16)
    assert twins.restored(other_prompt(40)) == 16


def test_nothing_after_a_hole_in_the_mask_is_shared(client):
    twins = Twins(client)
    mask = (torch.arange(40) != 20)[None].long()
    assert twins.restored(prompt(40), attention_mask=mask) == 0
    assert twins.restored(prompt(40)) == 20
    assert twins.restored(prompt(40), attention_mask=mask) == 20


def test_the_filling_of_a_finished_row_is_not_published(client):
    twins = Twins(client)
    batch = padded(prompt(16), other_prompt(16))
    first = twins.plain.generate(**batch, max_new_tokens=1)[0, -1].item()
    output = twins.generate(**batch, max_new_tokens=18, eos_token_id=first)
    assert output.sequences.shape[1] == 34
    assert twins.usage.published_tokens == 16 + 32


@pytest.mark.parametrize(
    ("options", "generated_restored"),
    [
        ({"do_sample": True, "temperature": 1.5}, True),
        ({"do_sample": True, "num_return_sequences": 3}, True),
        ({"num_beams": 3, "num_return_sequences": 2, "output_scores": True}, False),
        ({"num_beams": 2, "do_sample": True}, False),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, True),
        ({"guidance_scale": 1.5}, True),
    ],
)
def test_samples_and_beams_match_and_publish_only_their_own_kv(
    client, two_kinds, options, generated_restored
):
    twins = Twins(client, two_kinds, keep_last=False)
    batch = padded(prompt(27), other_prompt(20))
    for restored in (0, 23 + 16):
        assert twins.restored(**batch, max_new_tokens=10, **options) == restored
    last = twins.output.sequences[-1:, 7:]
    assert twins.restored(last) == (24 if generated_restored else 16)


def test_beams_publish_their_prompts_from_a_callers_empty_cache(client, two_kinds):
    twins = Twins(client, two_kinds, keep_last=False)
    batch = padded(prompt(27), other_prompt(20))
    for restored in (0, 23 + 16):
        cache = transformers.DynamicCache(config=two_kinds.config)
        assert twins.restored(**batch, num_beams=2, **{CACHE: cache}) == restored


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.layers[0].keys.mul_(2),
        lambda cache: cache.reorder_cache(torch.tensor([2, 3, 0, 1])),
    ],
)
def test_a_cache_that_a_callback_edits_between_beam_steps_is_never_shared(client, change):
    twins, cache = Twins(client), transformers.DynamicCache()

    def edit(input_ids, scores):
        if input_ids.shape[1] == 21:
            change(cache)
        return scores

    options = {"num_beams": 2, "max_new_tokens": 4, "logits_processor": [edit], CACHE: cache}
    twins.model.generate(**padded(prompt(20), other_prompt(20)), **options)
    assert twins.usage.reasons == ["something other than the model changed the cache"]


def test_a_callers_empty_cache_is_filled_and_continues_over_turns(client, model):
    reader = Twins(client, copy.deepcopy(model), keep_last=False)
    reader.generate(prompt(20))
    twins = Twins(client, model)
    cache = transformers.DynamicCache(config=model.config)
    assert twins.restored(prompt(20), **{CACHE: cache}) == 16
    assert twins.output[CACHE] is cache
    for _ in range(2):
        turn = next_turn(twins.output, 9)
        assert twins.restored(turn, **{CACHE: copy.deepcopy(twins.output[CACHE])}) == 0
        assert twins.passes[0] == 10
        assert reader.restored(turn, max_new_tokens=1) == turn.shape[1] // STEP * STEP


def test_a_cache_without_a_config_works_under_its_older_name(client):
    twins = Twins(client, keep_last=False)
    for restored in (0, 16):
        cache = transformers.DynamicCache()
        assert twins.restored(prompt(20), past_key_values=cache) == restored
        assert cache.get_seq_length() == 23


def test_a_refused_call_leaves_the_callers_cache_empty(client):
    twins, cache = Twins(client), transformers.DynamicCache()
    twins.generate(prompt(20))
    with pytest.raises(ValueError, match="max_length"):
        twins.model.generate(prompt(20), max_length=5, **{CACHE: cache})
    assert (cache.get_seq_length(), "update" in vars(cache)) == (0, False)


def of_other_tokens(twins, cache):
    return twins.plain.generate(other_prompt(20), max_new_tokens=4, return_dict_in_generate=True)[
        CACHE
    ]


def edited_in_place(twins, cache):
    cache.layers[-1].values.numpy()[0, 0, -1] += 1
    return cache


@pytest.mark.parametrize("spoil", [of_other_tokens, edited_in_place])
def test_kv_in_a_callers_cache_that_is_not_of_its_tokens_is_used_but_never_shared(
    client, two_kinds, spoil
):
    twins = Twins(client, two_kinds)
    output = twins.generate(prompt(20))
    turn = next_turn(output, 20)
    twins.generate(turn, **{CACHE: spoil(twins, output[CACHE])})
    assert twins.usage.published_tokens == 0
    assert "not that of the previous call" in twins.usage.reasons[0]
    assert twins.restored(turn) == 16


def test_the_previous_calls_cache_with_other_tokens_is_never_shared(client):
    twins = Twins(client)
    twins.generate(other_prompt(40), **{CACHE: twins.generate(prompt(20))[CACHE]})
    assert twins.restored(other_prompt(40)) == 0


def test_editing_a_returned_cache_does_not_reach_the_next_turn(client, two_kinds):
    twins = Twins(client, two_kinds)
    output = twins.generate(prompt(20))
    for layer in output[CACHE].layers:
        layer.keys.zero_()
    assert twins.restored(next_turn(output)) == 23


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("at_length", [21, 24])
def test_a_cache_that_a_callback_edits_is_never_shared(client, in_place, at_length):
    twins, cache = Twins(client), transformers.DynamicCache()

    def edit(input_ids, scores, **_):
        if input_ids.shape[1] == at_length:
            layer = cache.layers[0]
            layer.keys = layer.keys.mul_(2) if in_place else layer.keys * 2
        return torch.tensor([False])

    twins.model.generate(prompt(20), max_new_tokens=4, stopping_criteria=[edit], **{CACHE: cache})
    assert twins.usage.reasons == ["something other than the model changed the cache"]
    assert twins.restored(prompt(20)) == 0


def test_kv_is_published_under_the_tokens_that_the_model_was_given(client):
    def rewrite_history(input_ids, scores):
        input_ids[:, 10:] = 1
        return scores

    twins = Twins(client)
    options = {"max_new_tokens": 15, "logits_processor": [rewrite_history]}
    assert twins.restored(twins.model.generate(prompt(10), **options)) == 10


def swap_rows_unseen(model):
    weight = model.model.layers[0].self_attn.k_proj.weight.detach().numpy()
    weight[[0, 1]] = weight[[1, 0]]


def scale_as_an_optimiser_does(model):
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight.mul_(2)


@pytest.mark.parametrize("keep_last", [False, True])
@pytest.mark.parametrize(
    "change", [swap_rows_unseen, scale_as_an_optimiser_does, lambda model: model.double()]
)
def test_changed_weights_never_get_the_old_kv(client, change, keep_last):
    twins = Twins(client, keep_last=keep_last)
    twins.generate(prompt(20))
    change(twins.model)
    change(twins.plain)
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19 if keep_last else 16]


def test_a_miss_under_weights_that_changed_unseen_is_not_shared_with_the_old_ones(client):
    twins = Twins(client)
    for each in (twins.model, twins.plain):
        swap_rows_unseen(each)
    twins.generate(prompt(20))
    assert twins.usage.reasons == ["the model has changed since it was last checked"]
    for each in (twins.model, twins.plain):
        swap_rows_unseen(each)
    assert twins.generate(prompt(20)) and twins.usage.restored_tokens == 0


def test_kv_of_weights_that_change_while_generating_is_not_shared(client):
    twins = Twins(client)
    twins.generate(prompt(9))

    def edit(input_ids, scores):
        if input_ids.shape[1] == 21:
            swap_rows_unseen(twins.model)
        return scores

    twins.model.generate(prompt(20), max_new_tokens=8, logits_processor=[edit])
    assert (twins.usage.restored_tokens, twins.usage.published_tokens) == (9, 0)
    assert Twins(client).restored(prompt(30)) == 8


def test_weights_are_read_only_to_use_or_to_share_kv(client, monkeypatch):
    twins = Twins(client)
    counted = mock.Mock(wraps=checksum.checksum)
    monkeypatch.setattr(_fingerprint, "checksum", counted)

    def reads(tokens):
        counted.reset_mock()
        twins.generate(tokens)
        return counted.call_count

    assert [reads(prompt(3)), reads(prompt(25)), reads(prompt(25)), reads(prompt(40))] == [
        0,
        1,
        1,
        2,
    ]


def test_a_chat_below_one_segment_continues_once_it_has_done_enough_work(client):
    model = tiny()
    attachment = kvtier.transformers.attach(model, client)
    for new_tokens, restored in {30: 0, 40: 49}.items():
        first = model.generate(prompt(10), max_new_tokens=new_tokens)
        model.generate(torch.cat([first, prompt(2)], dim=1), max_new_tokens=1)
        assert attachment.usage.restored_tokens == restored


def test_a_hook_suspends_the_cache_even_if_it_removes_itself(client):
    twins = Twins(client)

    def steer_once(module, inputs, output):
        handle.remove()
        return output + 1

    handle = twins.model.model.layers[0].mlp.register_forward_hook(steer_once)
    twins.model.generate(prompt(20), max_new_tokens=4)
    assert "only_observes" in twins.usage.reasons[0]
    twins.model.register_forward_hook(only_observes(lambda *_: None))
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]


def test_its_kv_never_reaches_a_prefix_cache(client):
    Twins(client).generate(prompt(20))
    for reproducible in (False, True):
        cache = PrefixCache(tiny(), client, tokens_per_segment=STEP, reproducible=reproducible)
        assert cache.prefill(prompt(20)).usage.restored_tokens == 0


def test_a_prefix_caches_salted_call_bypasses_the_attachment(client):
    twins = Twins(client)
    cache = PrefixCache(twins.model, client, tokens_per_segment=STEP)
    output, _ = cache.generate(prompt(5), salt="private", max_new_tokens=20)
    assert twins.restored(output) == 0


def test_damage_to_one_row_shortens_the_hit_of_the_batch(client, daemon):
    twins = Twins(client)
    batch = padded(prompt(43), other_prompt(40))
    keys = twins.generate(**batch)[CACHE].layers[0].keys[1, 0, 3 + 2 * STEP]
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, keys.numpy().tobytes())
    daemon.start()
    twins.generate(**batch)
    assert twins.usage.reasons == ["the restore ended early: DAMAGED"]
    assert twins.usage.restored_tokens == 19 + 16
    assert twins.restored(**batch) == 40 + 37


def test_an_invalidation_also_drops_the_previous_call(client, daemon):
    twins = Twins(client)
    twins.generate(prompt(20))
    daemon.command("invalidate", "LlamaForCausalLM", "--yes")
    twins.generate(prompt(20))
    assert twins.usage.restored_tokens == 0
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]
