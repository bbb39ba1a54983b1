"""Whatever changes the KV gives a miss, even at an equal size in bytes."""

import gc
import shutil
import time
import tracemalloc

import pytest
import torch
from layers import full
from rig import prompt
from vllm.lora.request import LoRARequest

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


@pytest.mark.parametrize("loaded_by", ["request", "add_lora"])
def test_an_adapter_under_the_number_of_another_is_not_cached(start_engine, tmp_path, loaded_by):
    """vLLM goes by the number, so it computes the second request with the first adapter."""
    first, second = write_adapter(tmp_path / "a"), write_adapter(tmp_path / "b", "two")
    engine = start_engine()
    if loaded_by == "request":
        engine.run(prompt(10), lora_request=first)
    else:
        engine.core.add_lora(first)
    engine.run(PROMPT, lora_request=second)
    assert [start_engine().run(PROMPT, lora_request=second) for _ in range(2)] == [COLD, HIT]


def test_an_adapter_behind_a_link_that_has_moved_is_not_cached(start_engine, tmp_path):
    for version in ("one", "two"):
        (tmp_path / version).mkdir()
        write_adapter(tmp_path / version / "adapter", version)
    (link := tmp_path / "current").symlink_to("one")
    lora = LoRARequest("chat", 1, str(link / "adapter"))
    engine = start_engine()
    engine.core.add_lora(lora)
    link.unlink()
    link.symlink_to("two")
    engine.run(PROMPT, lora_request=lora)
    assert [start_engine().run(PROMPT, lora_request=lora) for _ in range(2)] == [COLD, HIT]


def test_adapters_are_not_cached_after_a_call_that_could_change_them(start_engine, tmp_path):
    lora = write_adapter(tmp_path / "adapter")
    engine = start_engine(enable_prefix_caching=False)
    engine.run(PROMPT, lora_request=lora)
    engine.core.sleep(reset_connector=False)
    engine.core.wake_up()
    assert engine.run(PROMPT, lora_request=lora) == HIT
    engine.core.collective_rpc(lambda worker: None)
    assert engine.run(PROMPT, lora_request=lora) == COLD


def test_new_adapters_take_no_memory(start_engine, tmp_path):
    engine = start_engine()

    def add(numbers):
        for number in numbers:
            engine.core.add_lora(LoRARequest("chat", number, str(tmp_path / f"step-{number}")))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = add(range(1, 200))
        assert add(range(200, 1200)) - before < 20_000
    finally:
        tracemalloc.stop()
