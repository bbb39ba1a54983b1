"""Whatever changes a page gives a miss, even at an equal size. What cannot be told is refused."""

import functools
import os
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from hicache_rig import mha, mla, prompt
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool

from kvtier._engines import checkpoint

PROMPT = prompt(10)
CHANGES = {
    "weights": ((), {"settings": {"weights": "v2"}}),
    "tenant": ((), {"settings": {"tenant": "other"}}),
    "weight version": (("--weight-version", "2"), {}),
    "model dtype": (("--dtype", "float16"), {}),
    "pool dtype": ((), {"kv": functools.partial(mha, torch.float16)}),
    "rope": (("--json-model-override-args", '{"rope_theta": 5.0}'), {}),
    "layout": (("--hicache-mem-layout", "page_head"), {}),
    "tensor split": (("--tp-size", "2"), {}),
    "pipeline split": (("--pp-size", "2"), {}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_change_of_the_server_misses(start_server, change):
    flags, options = CHANGES[change]
    start_server().write(PROMPT)
    changed = start_server(*flags, **options)
    assert changed.prefetch(PROMPT) == 0
    changed.write(PROMPT)
    assert start_server(*flags, **options).prefetch(PROMPT) == 10


def test_a_set_of_names_has_one_digest_in_every_process():
    """SGLang keeps --lora-target-modules in a set."""
    code = "from kvtier._engines.digest import digest_json; print(digest_json({*'abcdefgh'}))"
    environments = [{**os.environ, "PYTHONHASHSEED": seed} for seed in ("1", "2")]
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env=e) for e in environments
    )
    assert first == second


def test_fp8_variants_with_one_storage_dtype_are_kept_apart(start_server):
    def start(name, dtype):
        return start_server("--kv-cache-dtype", name, kv=functools.partial(mha, dtype))

    start("fp8_e4m3", torch.float8_e4m3fn).write(PROMPT)
    assert start("fp8_e5m2", torch.float8_e5m2).prefetch(PROMPT) == 0
    assert start("fp8_e4m3", torch.float8_e4m3fn).prefetch(PROMPT) == 10


def test_salts_and_adapter_ids_keep_prompts_apart(start_server):
    server = start_server()
    server.write(prompt(10, cache_salt="chat"))
    others = [{"cache_salt": "chat"}, {"cache_salt": "other"}, {"extra_key": "chat"}, {}]
    assert [server.prefetch(prompt(10, **other)) for other in others] == [10, 0, 0, 0]


def test_weights_and_adapters_are_known_by_their_files(
    start_server, model_dir, tmp_path, monkeypatch
):
    def hit(weights, adapter):
        (model_dir / "model.safetensors").write_text(weights)
        (tmp_path / "adapter_model.safetensors").write_text(adapter)
        server = start_server("--lora-paths", f"chat={tmp_path}", settings={"weights": ""})
        pages = server.prefetch(PROMPT)
        server.write(PROMPT)
        return pages

    monkeypatch.setattr(checkpoint, "process_start_ns", time.time_ns)
    assert [hit("a", "a"), hit("a", "a"), hit("b", "a"), hit("a", "b")] == [0, 10, 0, 0]


def test_a_clear_outlasts_a_detach(start_server, model_dir):
    server = start_server()
    server.write(PROMPT)
    config = server.controller.storage_config
    server.controller.clear_storage_backend()
    server.controller.detach_storage_backend()
    server.controller.attach_storage_backend("dynamic", 256, str(model_dir), config.extra_config)
    assert server.prefetch(PROMPT) == 0


REFUSALS = {
    'add "interface_v1": 1': ((), {"extra": {"interface_v1": 0}}),
    "pass an object of settings": ((), {"extra": {"kvtier": "on"}}),
    "no setting 'tokens_per_segment'": ((), {"settings": {"tokens_per_segment": 256}}),
    "--load-format dummy": (("--load-format", "dummy"), {"settings": {"weights": ""}}),
    "--nnodes is 2": (("--tp-size", "2", "--nnodes", "2"), {"kv": mla}),
    "no sliding_window for the swa pool": (
        ("--json-model-override-args", '{"sliding_window": null}'),
        {"pools": ["swa"]},
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_it_refuses_to_start(start_server, message):
    flags, options = REFUSALS[message]
    with pytest.raises(ValueError, match=message):
        start_server(*flags, **options)


def test_it_refuses_pools_that_do_not_show_their_bytes(start_server):
    server = start_server(pools=["mamba"])
    with pytest.raises(ValueError, match="the kv pool, a LogicalHostPool"):
        server.backend.register_mem_pool_host(LogicalHostPool(64, 16))
    server.pools["mamba"].layout = "layer_first"
    with pytest.raises(ValueError, match=r"the mamba pool, a MambaPoolHost .* no zero-copy access"):
        server.backend.register_mem_host_pool_v2(server.pools["mamba"], "mamba")


def test_it_warns_only_of_tiny_pages(start_server, log):
    server = start_server()
    assert log.text == ""
    with mock.patch.object(server.pools["kv"], "page_size", 1):
        server.backend.register_mem_pool_host(server.pools["kv"])
    assert "--page-size 1 makes a tiny segment" in log.text
