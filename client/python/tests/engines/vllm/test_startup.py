"""What could give a wrong byte is refused by name, and what would spoil hits is warned of."""

from unittest import mock

import pytest
from layers import full, mamba, replayed, sliding, with_gaps
from rig import prompt


def setting(section, name, value):
    return {"alter_config": lambda config: setattr(getattr(config, section), name, value)}


def tensors(change):
    return {"alter_tensors": change}


def split_into_k_and_v(caches):
    return {name: t.unflatten(3, (2, -1)).movedim(3, 0) for name, t in caches.items()}


REFUSALS = {
    "kv_load_failure_policy is 'fail'": {"transfer": {"kv_load_failure_policy": "fail"}},
    "no setting 'runtime-dir'": {"settings": {"runtime-dir": "/run"}},
    "lookup_timeout is '2'": {"settings": {"lookup_timeout": "2"}},
    "transfer_timeout is 0": {"settings": {"transfer_timeout": 0}},
    "weights is 3": {"settings": {"weights": 3}},
    "tokens_per_segment is -16": {"settings": {"tokens_per_segment": -16}},
    "is 100; use a multiple of 16": {"settings": {"tokens_per_segment": 100}},
    "vLLM keeps recurrent state": {"layers": [full(), mamba()]},
    "pass --enable-prefix-caching": {
        "layers": [full(), mamba(enable_prefix_caching=False)],
        "enable_prefix_caching": False,
        "settings": {"tokens_per_segment": None},
    },
    "RSWAManager": {"layers": [with_gaps(32)]},
    "bounded_replay=True": {"layers": [full(), replayed(32)]},
    "a pipeline stage has no layer": {"layers": [full(), sliding(32)], "pipeline_parallel_size": 2},
    "--load-format dummy": {"settings": {"weights": ""}, "load_format": "dummy"},
    "--prefill-context-parallel-size": setting(
        "parallel_config", "prefill_context_parallel_size", 2
    ),
    "--decode-context-parallel-size": setting("parallel_config", "decode_context_parallel_size", 2),
    "external_launcher": setting(
        "parallel_config", "distributed_executor_backend", "external_launcher"
    ),
    "whose KV depends on later tokens or": setting("attention_config", "use_non_causal", True),
    "both off": {
        "enable_prefix_caching": False,
        "enable_chunked_prefill": False,
        "max_num_batched_tokens": 512,
    },
    r"has the shape \(2, 128, 2, 16, 8\)": tensors(split_into_k_and_v),
    "registered no cache for model.layers.0": tensors(lambda all: dict(list(all.items())[1:])),
    "draft is in no KV cache group": tensors(
        lambda all: {**all, "draft": all["model.layers.0.attn"].clone()}
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_it_refuses_to_start(start_engine, message):
    with pytest.raises(ValueError, match=message):
        start_engine(**REFUSALS[message])


def test_it_refuses_ranks_on_several_machines(start_engine):
    names = mock.patch("kvtier.vllm.worker.socket", **{"gethostname.side_effect": ["a", "b"]})
    with names, pytest.raises(ValueError, match=r"ranks run on \['a', 'b'\]"):
        start_engine(tensor_parallel_size=2)


def test_the_defaults_draw_no_warning(start_engine, log):
    start_engine({"tokens_per_segment": None}).run(prompt(300))
    assert start_engine({"tokens_per_segment": None}).run(prompt(300)) == 300 - 256
    assert "INFO kvtier: segments of 256 tokens" in log.text
    assert "WARNING" not in log.text


def test_it_warns_of_a_random_hash_root(start_engine, log, monkeypatch):
    def run():
        return start_engine(prefix_caching_hash_algo="xxhash").run(prompt(300))

    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert [run(), run()] == [300, 300 - 256]
    assert "is random" not in log.text
    monkeypatch.delenv("PYTHONHASHSEED")
    assert [run(), run()] == [300, 300]
    assert "the hash root of --prefix-caching-hash-algo xxhash is random" in log.text


def test_it_warns_of_a_segment_that_no_prompt_can_fill(start_engine, log):
    start_engine({"tokens_per_segment": 512})
    assert "does not fit below --max-model-len 512" in log.text
