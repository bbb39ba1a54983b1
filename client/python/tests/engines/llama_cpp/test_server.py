"""The OpenAI-compatible server, as a user starts it, and the manual's first example."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import urllib.request

import pytest
from support import ROOT, eventually

SYSTEM = {"role": "system", "content": "You answer in one word. " * 30}
QUESTION = {"role": "user", "content": "What is the capital of France?"}
ONE_THREAD = {"n_threads": 1, "n_threads_batch": 1, "verbose": False}


@contextlib.contextmanager
def server(module, models, tmp_path, *flags):
    """Yields a function that posts a request. The server ends with SIGTERM."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    config = {"host": "127.0.0.1", "port": port, "models": [ONE_THREAD | m for m in models]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    command = [sys.executable, "-m", module, "--config_file", tmp_path / "config.json", *flags]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **body):
        data = json.dumps({"temperature": 0, "max_tokens": 8} | body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/{path}", data, headers)
        text = opener.open(request).read().decode()
        if not body.get("stream"):
            return json.loads(text)["choices"]
        return [json.loads(line)["choices"] for line in re.findall(r"data: (\{.*\})", text)]

    def listens():
        assert process.poll() is None, "the server has ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env={**os.environ, "HOST": "127.0.0.1"}) as process:
        try:
            eventually(listens, 120)
            yield post
        finally:
            process.terminate()


def ours(daemon, models, tmp_path, **settings):
    flag = json.dumps({"runtime_dir": str(daemon.runtime_dir), **settings})
    return server("kvtier.llama_cpp.server", models, tmp_path, "--kvtier", flag)


def hit_tokens(daemon):
    return sum(tier["hit_tokens"] for tier in daemon.command("status")["tiers"])


def test_chats_hit_after_a_restart_of_server_and_daemon(daemon, smollm, tmp_path):
    models, chat = [{"model": str(smollm)}], {"messages": [SYSTEM, QUESTION]}
    with ours(daemon, models, tmp_path) as post:
        chunks = post("chat/completions", stream=True, **chat)
    streamed = "".join(chunk[0]["delta"].get("content", "") for chunk in chunks)
    assert "Paris" in streamed
    daemon.command("flush")
    daemon.start()
    with ours(daemon, models, tmp_path) as post:
        assert post("chat/completions", **chat)[0]["message"]["content"] == streamed
    assert hit_tokens(daemon) >= 128


def test_each_of_several_models_answers_as_in_the_stock_server(daemon, model_of, tmp_path):
    models = [
        {"model": str(model_of()), "model_alias": "a"},
        {"model": str(model_of(seed=1)), "model_alias": "b"},
        {"model": str(model_of("lfm2")), "model_alias": "hybrid"},
    ]

    def session(post):
        options = {"prompt": "0123456789" * 30, "logprobs": 2, "temperature": 1, "seed": 1}
        for extra in ({}, {}, {"stream": True}, {"echo": True}):
            for name in ("a", "b", "hybrid"):
                yield post("completions", model=name, **options, **extra)

    with server("llama_cpp.server", models, tmp_path) as post:
        expected = list(session(post))
    assert expected[0] != expected[1]
    with ours(daemon, [m | {"cache": True} for m in models], tmp_path, weights="v1") as post:
        assert list(session(post)) == expected
    assert hit_tokens(daemon) == 4 * 256


@pytest.mark.parametrize(
    ("flags", "status", "texts"),
    [
        (["--help"], 0, ["--kvtier JSON", "--n_gpu_layers"]),
        (["--kvtier", '{"tenent": "a"}'], 2, ["no setting 'tenent'"]),
    ],
)
def test_flags_are_explained(flags, status, texts):
    command = [sys.executable, "-m", "kvtier.llama_cpp.server", *flags]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == status and all(text in ran.stdout + ran.stderr for text in texts)


def test_the_manuals_example_hits_on_its_second_run(daemon, model, tmp_path):
    page = (ROOT / "docs/using/llama-cpp.md").read_text()
    program = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    (tmp_path / "model.gguf").symlink_to(model)
    env = {**os.environ, "KVTIER_RUNTIME_DIR": str(daemon.runtime_dir)}
    for pattern in (r"restored 0 of", r"restored [1-9]\d+ of"):
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=env)
        assert re.search(pattern, output.decode())
