"""vLLM reads its environment on import, so that comes first."""

import contextlib
import json
import os

import pytest

os.environ.update(
    VLLM_TARGET_DEVICE="cpu",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    OMP_NUM_THREADS="1",
    # Triton's interpreter runs the model runner's kernels, and vLLM allows it if it sees no GPU.
    TRITON_INTERPRET="1",
    CUDA_VISIBLE_DEVICES="",
)
os.environ.pop("PYTHONHASHSEED", None)

from engine_logs import logged_text
from rig import Engine

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "vocab_size": 1000,
    "dtype": "bfloat16",
}


@pytest.fixture(scope="session")
def model_dir(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    (path / "config.json").write_text(json.dumps(TINY_LLAMA))
    return path


@pytest.fixture
def start_engine(daemon, model_dir, monkeypatch):
    """Each engine starts with an empty cache of its own, so only the daemon can give it a hit."""
    # On a loaded machine, the default timeouts would turn a hit into a miss.
    monkeypatch.setattr("kvtier._connection._ATTEMPT_SECONDS", 20)
    with contextlib.ExitStack() as stack:

        def start(settings=None, model=model_dir, **options):
            usual = {"runtime_dir": str(daemon.runtime_dir), "weights": "v1", "lookup_timeout": 20}
            settings = usual | (settings or {})
            return stack.enter_context(contextlib.closing(Engine(model, settings, **options)))

        yield start


@pytest.fixture
def log():
    with logged_text("vllm.kvtier") as log:
        yield log
