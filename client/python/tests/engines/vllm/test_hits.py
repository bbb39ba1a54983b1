"""Every test counts the tokens that the model computed, and the model checks each byte it reads."""

from unittest import mock

import pytest
from layers import BLOCK, chunked, full, mamba, mla, sliding
from ranks import UNTOUCHED
from rig import SEGMENT, prompt
from support import eventually
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvtier import Client, Hint

PROMPT = prompt(300)


def test_a_new_engine_computes_only_what_follows_the_stored_segments(start_engine):
    assert start_engine().run(PROMPT) == 300
    assert start_engine().run(PROMPT) == 300 - 256
    assert start_engine().run(PROMPT[:150] + prompt(100, seed=1)) == 250 - 128


def test_it_hits_with_vllms_own_prefix_cache_off(start_engine):
    engine = start_engine(enable_prefix_caching=False)
    assert engine.run(PROMPT) == 300
    assert engine.run(PROMPT) == 300 - 256


def test_generated_tokens_hit_in_the_next_turn(start_engine):
    first = start_engine()
    request = first.submit(prompt(20), new_tokens=120)
    first.drain()
    assert start_engine().run([*request.all_token_ids, 1, 2]) == 142 - 128


@pytest.mark.parametrize("local", [0, BLOCK, SEGMENT, SEGMENT + BLOCK, 3 * SEGMENT - BLOCK])
@pytest.mark.parametrize(("length", "hit"), [(191, 128), (192, 128), (193, 192)])
def test_a_hit_leaves_a_token_to_compute_whatever_the_local_hit(start_engine, length, hit, local):
    start_engine().run(PROMPT)
    engine = start_engine()
    engine.run([*PROMPT[:local], 1001])
    assert engine.run(PROMPT[:length]) == length - max(hit, local)


def test_a_load_does_not_write_into_the_blocks_of_a_local_hit(start_engine):
    start_engine().run(PROMPT)
    engine = start_engine()
    engine.run(PROMPT[: BLOCK + 1])
    local_block = engine.ranks[0].pages("model.layers.0.attn")[1]
    local_block.bitwise_not_()
    marked = local_block.clone()
    request = engine.submit(PROMPT)
    engine.run_until(lambda: engine.scheduler.finished_recving_kv_req_ids)
    assert local_block.equal(marked)
    local_block.bitwise_not_()
    engine.drain()
    assert engine.evaluated(request) == 300 - 256


@pytest.mark.parametrize("layout", [layout.name for layout in KVCacheLayout])
def test_each_layout_is_restored_into_other_blocks_and_nowhere_else(start_engine, layout):
    first = start_engine(layout=layout, blocks=90)
    first.run(prompt(100, seed=1))
    first.run(PROMPT)
    second = start_engine(layout=layout)
    assert second.run(PROMPT) == 300 - 256
    for name in second.ranks[0].layers:
        touched = (second.ranks[0].pages(name) != UNTOUCHED).flatten(1).any(1)
        assert touched.nonzero().flatten().tolist() == list(range(1, 20))


def test_a_block_may_span_several_of_the_kernels(start_engine):
    start_engine(kernel_block=4).run(PROMPT)
    assert start_engine(kernel_block=4).run(PROMPT) == 300 - 256


def test_a_layer_that_shares_anothers_kv_is_left_out(start_engine):
    def share(tensors):
        return {**tensors, "model.layers.9.attn": tensors["model.layers.3.attn"]}

    start_engine(alter_tensors=share).run(PROMPT)
    assert start_engine().run(PROMPT) == 300 - 256


MODELS = {
    "mla": [mla()] * 4,
    "mixed head sizes, as with a draft model": [full(), full(head_size=16)] * 2,
    "window within a segment": [full(), sliding(24)] * 2,
    "window across segments": [full(), sliding(100)] * 2,
    "window of whole segments": [full(), sliding(129)] * 2,
    "only windows": [sliding(100)] * 4,
    "unequal block sizes": [full(head_size=4, block_size=2 * BLOCK), sliding(100)] * 2,
    "chunked attention": [full(), chunked(192)] * 2,
}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("model", MODELS)
def test_each_kind_of_attention_is_restored(start_engine, model, overlap):
    def start():
        return start_engine(layers=MODELS[model], overlap=overlap, max_num_batched_tokens=50)

    assert start().run(PROMPT, new_tokens=30) == 329
    assert start().run(PROMPT) == 300 - 256
    engine = start()
    assert engine.run(PROMPT[:150]) == 150 - 128
    assert engine.run(PROMPT) == 300 - 256


@pytest.mark.parametrize("overlap", [False, True])
def test_recurrent_state_hits_only_where_vllm_kept_a_snapshot(start_engine, overlap):
    def start():
        layers = [full(), mamba()] * 2
        return start_engine({"tokens_per_segment": None}, layers=layers, overlap=overlap)

    assert start().run(PROMPT, new_tokens=30) == 329
    assert start().run(PROMPT + prompt(50, seed=1), new_tokens=30) == 379 - 288
    assert start().run(PROMPT + prompt(50, seed=1)) == 350 - 336
    assert start().run(PROMPT[:100]) == 100


@pytest.mark.parametrize(("tensor", "pipeline"), [(2, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("model", ["mla", "window across segments"])
def test_each_rank_gets_its_own_shard_back(start_engine, model, tensor, pipeline):
    split = {"tensor_parallel_size": tensor, "pipeline_parallel_size": pipeline}
    assert start_engine(layers=MODELS[model], **split).run(PROMPT) == 300
    assert start_engine(layers=MODELS[model], **split).run(PROMPT) == 300 - 256


@pytest.mark.parametrize(("layer", "copies"), [(mla(), 1), (full(), 2)])
def test_mla_is_stored_once_for_all_tensor_ranks(start_engine, daemon, layer, copies):
    start_engine(layers=[layer] * 4, tensor_parallel_size=2).run(PROMPT)
    assert daemon.command("status")["tiers"][0]["segments"] == 4 * copies


def test_a_head_that_only_vllm_still_has_is_saved_again(start_engine, daemon):
    engine = start_engine()
    engine.run(PROMPT)
    daemon.start("--policy", "lru", "--ram", "64MiB")
    assert engine.run(PROMPT) == 300 - 288
    assert start_engine().run(PROMPT) == 300 - 256


def test_a_request_for_prompt_logprobs_is_computed_in_full_and_still_saved(start_engine):
    assert start_engine().run(PROMPT, sampling={"prompt_logprobs": 1}) == 300
    assert start_engine().run(PROMPT, sampling={"prompt_logprobs": 1}) == 300
    assert start_engine().run(PROMPT) == 300 - 256


def test_a_consumer_only_loads_and_a_producer_only_saves(start_engine, log):
    consumer, producer = {"kv_role": "kv_consumer"}, {"kv_role": "kv_producer"}
    start_engine(transfer=consumer).run(PROMPT)
    assert start_engine().run(PROMPT) == 300
    assert start_engine(transfer=producer).run(PROMPT + prompt(30)) == 330
    assert start_engine(transfer=consumer).run(PROMPT + prompt(30)) == 330 - 320
    assert "never saves" in log.text
    assert "never loads" in log.text


def test_vllms_metrics_learn_which_tier_a_hit_came_from(start_engine, daemon):
    def sources():
        engine = start_engine()
        engine.run(PROMPT[: BLOCK + 1])
        engine.submit(PROMPT)
        while not engine.scheduler.connector_prefix_cache_stats.hits:
            step = engine.scheduler.schedule()
        found = engine.scheduler.connector_prefix_cache_stats.hits_by_source
        assert step.kv_connector_metadata.loads
        return found

    start_engine().run(PROMPT)
    assert sources() == {"host": 256 - BLOCK}
    daemon.command("flush")
    daemon.start()
    assert sources() == {"disk": 256 - BLOCK}


def test_prefill_and_first_token_times_are_reported(start_engine, daemon):
    start_engine().run(PROMPT)
    with mock.patch.object(Client, "report", autospec=True, side_effect=Client.report) as report:
        start_engine().run(PROMPT, new_tokens=5)
        eventually(lambda: any(call.args[1].output_tokens == 5 for call in report.call_args_list))
    client, sent = report.call_args.args
    assert (sent.prefill_start_tokens, sent.prefill_tokens) == (256, 44)
    assert 0 < sent.prefill_seconds < sent.ttft_seconds
    assert sent.tpot_seconds > 0
    assert client.report(sent) is None


@pytest.mark.parametrize(
    ("given", "hint"),
    [
        ({"kvtier_hint": "ended"}, Hint.ENDED),
        ({"kvtier_hint": "returns_soon"}, Hint.RETURNS_SOON),
        ({"kvtier_hint": 7}, Hint.NONE),
        (None, Hint.NONE),
    ],
)
def test_a_report_names_its_prompt_and_passes_on_a_hint(start_engine, given, hint):
    sampling = {"extra_args": {"kv_transfer_params": given}}
    with mock.patch.object(Client, "report", autospec=True, side_effect=Client.report) as report:
        start_engine().run(PROMPT, sampling=sampling)
        eventually(lambda: report.called)
    client, sent = report.call_args.args
    assert sent.hint is hint
    assert client.probe(sent.namespace, [sent.last_key]).length == 1
    assert client.report(sent) is None
