"""The adapter's device region, with models on the CPU and the stand-in for the CUDA driver."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from attached import Twins, other_prompt, padded
from support import BIN_DIR, damage
from tiny_models import ARCHITECTURES, prompt, run, tiny

import kvtier
from kvtier._cuda import driver
from kvtier._deadline import Deadline
from kvtier.transformers import PrefixCache, _device_route

DRIVER_DIR = BIN_DIR.parent / "test-device"
STEP = 8


@pytest.fixture(scope="module", autouse=True)
def device_dir(tmp_path_factory):
    directory = tmp_path_factory.mktemp("device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE_DIR", str(directory))
        patch.setattr(driver, "LIBRARY", str(DRIVER_DIR / "libcuda.so.1"))
        yield directory


@pytest.fixture(autouse=True)
def small_areas(monkeypatch):
    """Two of the tiny llama's segments, so that a prompt takes several batches."""
    monkeypatch.setattr(_device_route, "AREA_BYTES", 4096)


@pytest.fixture
def daemon(start_daemon, request):
    """By default it would have areas as small as ours staged."""
    flags = ("--ssd", "64MiB", "--gpu-copy", getattr(request, "param", "dma"))
    return start_daemon(*flags, env={"LD_LIBRARY_PATH": str(DRIVER_DIR)})


@pytest.fixture
def no_host_tensors(monkeypatch):
    for name in ("restore", "store"):
        monkeypatch.setattr(kvtier.Client, name, mock.Mock(side_effect=AssertionError(name)))


def adapter(model, client, gpu=0, **options):
    return PrefixCache(model, client, tokens_per_segment=STEP, gpu=gpu, **options)


def paths(daemon):
    return [each["path"] for each in daemon.command("status")["gpu_paths"]]


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_the_region_and_host_tensors_exchange_segments_bit_for_bit(model_type, client):
    model = tiny(model_type, **ARCHITECTURES[model_type])
    caches = [adapter(model, client), adapter(model, client, gpu=None)]
    for salt, (writer, reader) in enumerate((caches, caches[::-1])):
        expected, _, usage = run(writer, model, 61, salt=str(salt))
        assert (usage.published_tokens, usage.reasons) == (56, [])
        logits, evaluated, _ = run(reader, model, 61, salt=str(salt))
        assert evaluated == 5
        assert torch.equal(logits, expected)


@pytest.mark.parametrize(
    ("daemon", "path"),
    [("dma", "direct"), ("staged", "staged"), ("host", "host")],
    indirect=["daemon"],
)
def test_a_hit_after_a_crash_takes_the_device_path(client, daemon, path, no_host_tensors):
    model = tiny().to(torch.bfloat16)
    cache = adapter(model, client, reproducible=False)
    expected = run(cache, model, 96)[0]
    daemon.command("flush")
    daemon.kill()
    daemon.start()
    with torch.inference_mode():
        logits, evaluated, usage = run(cache, model, 96)
    assert (evaluated, usage.hit_tokens_by_tier) == (1, {kvtier.Tier.SSD: 96})
    assert torch.equal(logits, expected)
    assert paths(daemon) == [path]


@pytest.mark.parametrize("model_type", ["llama", "mistral", "gemma2"])
def test_threads_on_an_attached_model_take_turns_in_the_region(model_type, client, no_host_tensors):
    def twins():
        return Twins(client, tiny(model_type, **ARCHITECTURES[model_type]), gpu=0, keep_last=False)

    writer, reader = twins(), twins()
    prompts = [other_prompt(90)[:, start : start + 50] for start in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tokens: writer.model.generate(tokens, max_new_tokens=2), prompts))
    assert reader.restored(**padded(*prompts[:3], prompts[3][:, :45])) == 3 * 45 + 40


def test_areas_grow_to_hold_one_position(client, monkeypatch, no_host_tensors):
    monkeypatch.setattr(_device_route, "AREA_BYTES", 1)
    model = tiny().to(torch.bfloat16)
    cache = adapter(model, client)
    cache.prefill(prompt(30))
    model.float()
    assert [cache.prefill(prompt(30)).usage.restored_tokens for _ in range(2)] == [0, 24]


@pytest.mark.parametrize("position", [0, 3, 4])
def test_damage_in_any_batch_keeps_what_came_before_it(client, daemon, position, no_host_tensors):
    model = tiny()
    cache = adapter(model, client)
    expected = run(cache, model, 61)[0]
    keys = cache.prefill(prompt(61)).cache.layers[0].keys[0, 0, position * STEP]
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, keys.numpy().tobytes())
    daemon.start()
    logits, _, usage = run(cache, model, 61)
    assert usage.restored_tokens == position * STEP
    assert torch.equal(logits, expected)
    assert run(cache, model, 61)[1] == 5


def test_an_area_that_a_stalled_daemon_may_write_into_is_not_used_again(
    client, daemon, monkeypatch
):
    model = tiny()
    cache = adapter(model, client)
    expected = run(cache, model, 61)[0]
    monkeypatch.setattr(_device_route, "Deadline", lambda _: Deadline(3))
    stall = Path(os.environ["TEST_DEVICE_DIR"], f"stall-{daemon.pid}")
    stall.touch()
    try:
        logits, evaluated, _ = run(cache, model, 61)
        assert evaluated == 61
        assert torch.equal(logits, expected)
        other, _, usage = run(cache, model, 61, salt="other")
        assert usage.reasons == ["the daemon has not ended an earlier restore"]
    finally:
        stall.unlink()
    monkeypatch.setattr(_device_route, "Deadline", Deadline)
    assert run(cache, model, 61, salt="other")[2].published_tokens == 56
    logits, evaluated, _ = run(cache, model, 61, salt="other")
    assert evaluated == 5
    assert torch.equal(logits, other)


def test_without_room_on_the_gpu_kv_goes_through_host_tensors(client, daemon, caplog):
    model = tiny()
    full = Path(os.environ["TEST_DEVICE_DIR"], f"full-{os.getpid()}")
    full.touch()
    try:
        cache = adapter(model, client)
    finally:
        full.unlink()
    assert "through host tensors" in caplog.text
    assert [run(cache, model, 20)[1] for _ in range(2)] == [20, 4]
    assert paths(daemon) == []
