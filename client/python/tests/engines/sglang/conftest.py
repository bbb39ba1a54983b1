"""SGLang reads its environment on import, so that comes first."""

import contextlib
import json
import os

import pytest

os.environ.update(
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
)

import torch
from engine_logs import logged_text
from hicache_rig import Server
from sglang.srt.mem_cache.pool_host import common
from sglang.srt.plugins import load_plugins

from kvtier.sglang.server_watch import server_watch

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "sliding_window": 48,
    "vocab_size": 1000,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    (path / "config.json").write_text(json.dumps(TINY_LLAMA))
    return path


@pytest.fixture(scope="session", autouse=True)
def process_group(tmp_path_factory):
    store = tmp_path_factory.mktemp("group") / "store"
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture(scope="session", autouse=True)
def plugins():
    """As each of SGLang's processes does first."""
    load_plugins()


@pytest.fixture
def start_server(daemon, model_dir, monkeypatch):
    """SGLang's configuration is global, so only the latest server's can be changed or read."""
    monkeypatch.setattr(common, "_cuda_host_register", lambda *_, **__: None)  # It needs a GPU.
    with contextlib.ExitStack() as stack:

        def start(*flags, settings=None, **options):
            server_watch().__init__(has_served=False)  # As in a new process.
            settings = {"runtime_dir": str(daemon.runtime_dir), "weights": "v1", **(settings or {})}
            server = Server(model_dir, flags, settings, **options)
            return stack.enter_context(contextlib.closing(server))

        yield start


@pytest.fixture
def log():
    with logged_text("kvtier.sglang") as log:
        yield log
