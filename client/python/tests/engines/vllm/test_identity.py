"""Whatever changes the KV gives a miss, even at an equal size in bytes."""

import shutil
import time

import pytest
import torch
from checking_model import full
from rig import prompt
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from kvtier._engines import checkpoint

PROMPT = prompt(300)
COLD, HIT = 300, 300 - 256

CHANGES = {
    "weights": {"settings": {"weights": "v2"}},
    "tenant": {"settings": {"tenant": "other"}},
    "model dtype": {"dtype": "float16"},
    "KV dtype": {"layers": [full(dtype=torch.float16)] * 4},
    "KV cache dtype": {"kv_cache_dtype": "bfloat16"},
    "rope": {"hf_overrides": {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}},
    "layout": {"layout": "LBNHC"},
    "kernel block": {"kernel_block": 8},
    "heads": {"layers": [full(num_kv_heads=4, head_size=4)] * 4},
    "tensor split": {"tensor_parallel_size": 2},
    "pipeline split": {"pipeline_parallel_size": 2},
    "hash algorithm": {"prefix_caching_hash_algo": "sha256_cbor"},
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_of_the_engine_misses(start_engine, change):
    start_engine().run(PROMPT)
    assert start_engine(**CHANGES[change]).run(PROMPT) == COLD
    assert start_engine(**CHANGES[change]).run(PROMPT) == HIT


def test_the_size_of_the_cache_and_of_batches_does_not_matter(start_engine):
    start_engine().run(PROMPT)
    assert start_engine(blocks=60, max_num_batched_tokens=100).run(PROMPT) == HIT


def test_local_weights_are_known_by_their_files(
    start_engine, model_dir, tmp_path, monkeypatch, log
):
    def run(content):
        (model / "model.safetensors").write_text(content)
        return start_engine({"weights": ""}, model=model).run(PROMPT)

    model = shutil.copytree(model_dir, tmp_path / "model")
    assert [run("one"), run("one")] == [COLD, COLD]
    assert "has changed since this process started" in log.text
    monkeypatch.setattr(checkpoint, "process_start_ns", time.time_ns)
    assert [run("one"), run("one"), run("two"), run("one")] == [COLD, HIT, COLD, HIT]
    monkeypatch.setattr(checkpoint, "_LARGEST_READ_BYTES", 2)
    assert [run("one"), run("two")] == [COLD, COLD]
    assert start_engine({"weights": ""}, model=model).run(PROMPT) == HIT


def test_nothing_old_hits_after_a_reset_and_nothing_new_leaks_out(start_engine):
    engine = start_engine()
    engine.run(PROMPT)
    assert engine.core.reset_prefix_cache(reset_connector=True)
    engine.weights = "updated in place"
    assert engine.run(PROMPT) == COLD
    assert engine.run(prompt(300, seed=1)) == COLD
    assert engine.core.reset_prefix_cache()
    assert engine.run(PROMPT) == HIT
    assert start_engine().run(prompt(300, seed=1)) == COLD
    assert start_engine().run(PROMPT) == HIT


def test_a_request_that_runs_across_a_reset_saves_nothing_more(start_engine):
    engine = start_engine(enable_prefix_caching=False, max_num_batched_tokens=32)
    request = engine.submit(PROMPT)
    engine.run_until(lambda: request.num_computed_tokens)
    engine.scheduler.reset_connector_cache()
    engine.drain()
    engine.weights = "updated in place"
    assert engine.run(PROMPT) == COLD


def test_an_engine_that_an_invalidate_has_outdated_saves_nothing(start_engine, daemon, model_dir):
    """The prompt is too short for a lookup, so the rank's first save is the first to be refused."""
    outdated = start_engine()
    daemon.command("invalidate", str(model_dir), "--yes")
    request = outdated.submit(prompt(20, seed=1), new_tokens=120)
    outdated.drain()
    assert outdated.evaluated(request) == 139
    assert start_engine().run(request.all_token_ids) == 140
    assert start_engine().run(request.all_token_ids) == 140 - 128
    start_engine().run(PROMPT)
    assert outdated.run(PROMPT) == COLD


def write_adapter(path, weights="one", alpha=16):
    path.mkdir(exist_ok=True)
    (path / "adapter_model.safetensors").write_text(weights)
    (path / "adapter_config.json").write_text(f'{{"lora_alpha": {alpha}}}')
    return LoRARequest("chat", 1, str(path))


def test_an_adapter_is_known_by_its_content(start_engine, tmp_path):
    def run(**content):
        lora = write_adapter(tmp_path / "adapter", **content)
        return start_engine().run(PROMPT, lora_request=lora)

    start_engine().run(PROMPT)
    assert [run(), run(), run(weights="two"), run(alpha=32), run()] == [COLD, HIT, COLD, COLD, HIT]


def test_an_adapter_that_changes_under_a_running_engine_bypasses_the_cache(
    start_engine, tmp_path, log
):
    lora = write_adapter(tmp_path / "adapter")
    engine = start_engine(enable_prefix_caching=False)
    assert [engine.run(PROMPT, lora_request=lora) for _ in range(2)] == [COLD, HIT]
    write_adapter(tmp_path / "adapter", "two")
    assert [engine.run(PROMPT, lora_request=lora) for _ in range(2)] == [COLD, COLD]
    assert log.text.count("is not cached until a restart") == 1


def test_an_adapter_that_changes_during_a_request_ends_its_saves(start_engine, tmp_path):
    lora = write_adapter(tmp_path / "adapter")
    engine = start_engine(max_num_batched_tokens=64)
    request = engine.submit(PROMPT, lora_request=lora)
    engine.run_until(lambda: request.num_computed_tokens)
    write_adapter(tmp_path / "adapter")
    engine.drain()
    assert start_engine().run(PROMPT, lora_request=lora) == 300 - 64


def test_salts_and_adapter_names_keep_prompts_apart(start_engine, tmp_path):
    lora = write_adapter(tmp_path / "adapter")
    start_engine().run(PROMPT, lora_request=lora)
    runs = [start_engine().run(PROMPT, cache_salt=salt) for salt in ("chat", "chat", "other", None)]
    assert runs == [COLD, HIT, COLD, COLD]


def test_media_count_by_their_whole_identifier_and_their_offset(start_engine):
    def run(identifier, offset):
        engine = start_engine()
        place = PlaceholderRange(offset, 10)
        image = MultiModalFeatureSpec(None, "image", identifier, place)
        request = engine.submit([7] * 300, mm_features=[image])
        request.mm_features = []  # It is hashed by now, and this model has no encoder to schedule.
        engine.drain()
        return engine.evaluated(request)

    name = "0123456789abcdef" * 4
    assert [run(name, 70), run(name, 70)] == [COLD, HIT]
    assert [run(name[:-1] + "0", 70), run("f" + name[1:], 70), run(name, 71)] == [300 - 64] * 3
