"""kvtier-bench gate with its transformers backend, on small models with random weights."""

import json
import subprocess
import sys

from support import BIN_DIR

PLAN = """
primary = "ttft_mean"
engine_cpus = 1
arms.current.settings = { policy = "lru" }
arms.candidate.settings = { policy = "lru", direct_io = false }

[[cells]]
name = "real"
backend = "cpu"
model = "tiny"
segment_tokens = 16
prefix_tokens = 96
suffix_tokens = 16
growth = "turns"
order = "cycle"
requests = 8
warmup_requests = 2
restart = "clean"
concurrency = 2
output_tokens = 18
ram = "8MiB"
expect = "ssd"

[cells.config]
model_type = "llama"
vocab_size = 300
hidden_size = 64
intermediate_size = 64
num_hidden_layers = 2
num_attention_heads = 2
"""


def run_gate(directory, plan, python):
    (directory / "plan.toml").write_text(plan)
    command = [BIN_DIR / "kvtier-bench", "gate", directory / "plan.toml", "--repeats", "1"]
    command += ["--out", directory / "out", "--python", python]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True)


def test_a_real_model_gives_the_same_logits_in_every_arm_and_through_both_faults(tmp_path):
    ran = run_gate(tmp_path, PLAN, sys.executable)
    assert ran.returncode == 3, ran.stdout  # One repeat has no interval.
    for check in ("Samples", "Outputs", "Tiers", "Corruption", "Fallback"):
        assert f"| {check} | pass |" in ran.stdout

    lines = map(json.loads, (tmp_path / "out/samples.jsonl").read_text().splitlines())
    runs = [line["run"] for line in lines if "run" in line]
    timed = {run["arm"]: run["batches"][1] for run in runs if run["trial"] == "timed"}
    assert len(set(timed["cold"]["output"])) == 6
    assert timed["cold"]["restored_tokens"] == [0] * 6
    assert timed["candidate"]["hit_tokens"][0] == [0, 0, 112]
    assert timed["disk-off"]["hit_tokens"][0] == [0, 0, 0]


def test_a_required_cell_whose_python_is_missing_leaves_no_verdict(tmp_path):
    ran = run_gate(tmp_path, PLAN, tmp_path / "absent")
    assert ran.returncode == 3
    assert "| real | yes | the Python worker ended with code 127" in ran.stdout
    assert "| pass |" not in ran.stdout
