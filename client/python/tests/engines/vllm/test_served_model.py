"""`vllm serve` with a pretrained model and the flag from the manual, in new processes each time."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx
import pytest
import zmq
from msgspec import msgpack
from rig import prompt
from stored_segments import await_segments, damage_every_segment
from support import ROOT, counted_tokens, eventually

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
PROMPT = prompt(600)
FORKED = PROMPT[:300] + prompt(100, seed=1)
DECODED = 3  # The last of the new tokens is not fed back.

# Chunks of one segment make a hit do the same arithmetic as a cold run.
FLAGS = """
    --dtype float32 --max-model-len 1024 --max-num-batched-tokens 256 --max-num-seqs 2
    --no-enable-prefix-caching --block-size 32 --kv-cache-memory-bytes 100M --enforce-eager
    --logprobs-mode raw_logits --worker-cls torch_worker.TorchWorker
    --compilation-config {"custom_ops":["none"]} --kernel-config {"enable_jit_warmup":false}
""".split()  # noqa: SIM905


def manual_flag(daemon, **settings):
    manual = (ROOT / "docs/using/vllm.md").read_text()
    config = json.loads(re.search(r"--kv-transfer-config '(.*?)'", manual, re.DOTALL)[1])
    config["kv_connector_extra_config"] = {"runtime_dir": str(daemon.runtime_dir), **settings}
    return "--kv-transfer-config", json.dumps(config)


@contextlib.contextmanager
def serve(model, *flags):
    """Gives a function from a prompt to its tokens and top logits, and the count evaluated."""
    with tempfile.TemporaryDirectory() as directory:
        socket, counts = f"{directory}/http.sock", Path(directory, "evaluated")
        env = {
            **os.environ,
            "PYTHONPATH": f"{Path(__file__).parent}:{os.environ.get('PYTHONPATH', '')}",
            "EVALUATED_TOKENS_FILE": str(counts),
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_SERVER_DEV_MODE": "1",
        }
        command = [Path(sys.executable).with_name("vllm"), "serve", model, "--uds", socket]
        server = subprocess.Popen([*command, *FLAGS, *flags], env=env, start_new_session=True)
        http = httpx.Client(transport=httpx.HTTPTransport(uds=socket), timeout=300)

        def is_ready():
            assert server.poll() is None, "vllm serve has exited"
            with contextlib.suppress(httpx.TransportError):
                return http.get("http://localhost/health").is_success

        def complete(tokens, after_call=None):
            if after_call:
                body = {"method": after_call}
                http.post("http://localhost/collective_rpc", json=body).raise_for_status()
            counts.write_text("")
            body = {"prompt": tokens, "max_tokens": 1 + DECODED, "temperature": 0, "logprobs": 20}
            reply = http.post("http://localhost/v1/completions", json={**body, "ignore_eos": True})
            (choice,) = reply.raise_for_status().json()["choices"]
            assert len(choice["logprobs"]["top_logprobs"]) == 1 + DECODED
            evaluated = sum(map(int, counts.read_text().split()))
            return (choice["text"], choice["logprobs"]), evaluated - DECODED

        complete.metrics = lambda: http.get("http://localhost/metrics").text
        try:
            eventually(is_ready, seconds=600)
            yield complete
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--ram", "256MiB", "--ssd", "256MiB")


def test_logits_are_identical_to_a_run_without_kvtier(daemon):
    with serve(SMOLLM) as complete:
        (expected, evaluated), (forked, _) = complete(PROMPT), complete(FORKED)
        assert evaluated == 600

    with serve(SMOLLM, *manual_flag(daemon)) as complete:
        assert complete(PROMPT) == (expected, 600)
        await_segments(daemon, 2)
        assert complete(PROMPT) == (expected, 600 - 512)
        assert complete(FORKED) == (forked, 400 - 256)
        assert counted_tokens(daemon) == (512 + 256, 600 + 600 + 400)
    eventually(lambda: daemon.command("status")["regions"] == 0, seconds=5)

    daemon.command("flush")
    daemon.start()
    with serve(SMOLLM, *manual_flag(daemon)) as complete:
        assert complete(PROMPT) == (expected, 600 - 512)

        daemon.kill()
        assert complete(PROMPT) == (expected, 600)

        damage_every_segment(daemon)
        daemon.start()
        await_segments(daemon, 2, tier="ssd")
        assert complete(PROMPT) == (expected, 600)
        assert daemon.command("status")["requests"] > 0


def test_an_idle_server_announces_what_another_has_stored(start_daemon, tmp_path):
    daemon = start_daemon("--ram", "256MiB", "--keep-notes", "on")
    flags = manual_flag(daemon, keep_tokens=True)
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{tmp_path}/events"}
    with (
        serve(SMOLLM, *flags, "--kv-events-config", json.dumps(events)) as idle,
        zmq.Context() as context,
        context.socket(zmq.SUB) as router,
    ):
        router.subscribe(b"")
        router.connect(events["endpoint"])
        with serve(SMOLLM, *flags) as complete:
            complete(PROMPT)
            await_segments(daemon, 2)
        announced = []
        while len(announced) < 512:
            assert router.poll(20_000), "the idle server has not announced the prompt"
            for event in msgpack.decode(router.recv_multipart()[2])[1]:
                announced += event.get("token_ids", [])
        assert announced == PROMPT[:512]
        assert idle(PROMPT)[1] == 600 - 512
        assert re.search(r'vllm:kvtier_hit_tokens_total{.*tier="ram".*} 512', idle.metrics())


@pytest.mark.parametrize("split", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_two_ranks_restore_their_shards_until_the_weights_change(daemon, split):
    with serve(GPT2, split, "2", *manual_flag(daemon)) as complete:
        expected, evaluated = complete(PROMPT)
        assert evaluated == 600
        await_segments(daemon, 4)
        complete(prompt(1000, seed=2))  # Overwrites the blocks, so that a load must fill them.
        assert complete(PROMPT) == (expected, 600 - 512)
        assert complete(PROMPT, after_call="get_model_inspection") == (expected, 600 - 512)

        updated, evaluated = complete(PROMPT, after_call="edit_weights")
        assert (updated != expected, evaluated) == (True, 600)
        await_segments(daemon, 4 + 6 + 4)
        assert complete(PROMPT) == (updated, 600 - 512)
