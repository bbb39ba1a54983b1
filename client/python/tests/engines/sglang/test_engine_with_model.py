"""SGLang's engine with a pretrained model and the flags from the manual, in new processes."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hicache_rig import manual_flags
from stored_segments import await_segments, damage_every_segment
from support import ROOT, counted_tokens, eventually

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(range(100, 500))
FORKED = PROMPT[:330] + list(range(20))
DECODED = 3  # The last of the new tokens is not fed back.

# Chunks of one page make a hit do the same arithmetic as a cold run. The port is never opened.
FLAGS = """
    --device cpu --dtype float32 --attention-backend torch_native --context-length 1024
    --page-size 64 --chunked-prefill-size 64 --max-total-tokens 2048 --disable-overlap-schedule
    --hicache-io-backend direct --hicache-mem-layout layer_first --nccl-port 1
    --hicache-storage-prefetch-policy wait_complete
""".split()  # noqa: SIM905


@contextlib.contextmanager
def run_engine(*flags):
    """Gives a function from a prompt to its tokens and top logprobs, and the count evaluated."""
    read_end, write_end = os.pipe()
    with tempfile.TemporaryDirectory() as directory, open(read_end) as answers:
        counts = Path(directory, "evaluated")
        env = {
            **os.environ,
            "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{ROOT}/client/python/tests",
            "EVALUATED_TOKENS_FILE": str(counts),
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{directory}/group",
        }
        script = Path(__file__).with_name("cpu_engine.py")
        engine = subprocess.Popen(
            [sys.executable, script, str(write_end), *flags, *FLAGS],
            stdin=subprocess.PIPE,
            pass_fds=[write_end],
            env=env,
            text=True,
            start_new_session=True,
        )
        os.close(write_end)

        def complete(tokens, update_first=False):
            if update_first:
                print('"update"', file=engine.stdin)
            counts.write_text("")
            print(json.dumps(tokens), file=engine.stdin, flush=True)
            answer = json.loads(answers.readline())
            assert [len(logprobs) for logprobs in answer[1]] == [20] * (1 + DECODED)
            return answer, sum(map(int, counts.read_text().split())) - DECODED

        try:
            complete([1])  # Returns once it is ready, so that no warm-up is counted.
            yield complete
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(engine.pid, signal.SIGKILL)
            engine.communicate()


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--ram", "256MiB", "--ssd", "256MiB")


def test_logprobs_are_identical_to_a_run_without_kvtier(daemon):
    with run_engine("--model-path", MODEL) as complete:
        (expected, evaluated), (forked, _) = complete(PROMPT), complete(FORKED)
        assert evaluated == 400

    flags = manual_flags(MODEL, {"runtime_dir": str(daemon.runtime_dir)}, {})
    with run_engine(*flags) as complete:
        assert complete(PROMPT) == (expected, 400)
        await_segments(daemon, 6)
        assert complete(PROMPT) == (expected, 400 - 384)
        assert complete(FORKED) == (forked, 350 - 320)
        # The first is the single token with which run_engine waits for the start.
        eventually(lambda: counted_tokens(daemon) == (384 + 320, 1 + 400 + 400 + 350))

        updated, evaluated = complete(PROMPT, update_first=True)
        assert (updated != expected, evaluated) == (True, 400)
        await_segments(daemon, 12)
        assert complete(PROMPT) == (updated, 400 - 384)

    daemon.command("flush")
    daemon.start()
    with run_engine(*flags) as complete:
        assert complete(PROMPT) == (expected, 400 - 384)

        daemon.kill()
        assert complete(PROMPT) == (expected, 400)

        damage_every_segment(daemon)
        daemon.start()
        await_segments(daemon, 12, tier="ssd")
        assert complete(PROMPT) == (expected, 400)
        assert daemon.command("status")["requests"] > 0
