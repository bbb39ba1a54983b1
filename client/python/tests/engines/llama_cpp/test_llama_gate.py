"""kvtier-bench gate with its llama.cpp backend, on a tiny random model."""

import json
import subprocess
import sys

import pytest
from support import BIN_DIR

PLAN = """
primary = "ttft_mean"
arms.cold.repeats = 1
arms.current.settings = { policy = "lru" }
arms.candidate = { binary = "candidate", settings = { policy = "lru" } }

[[cells]]
name = "real"
backend = "llama.cpp"
model = "llama.gguf"
requests = 12
warmup_requests = 4
output_tokens = 18
ram = "8MiB"
"""
TURNS = """
segment_tokens = 16
prefix_tokens = 100
suffix_tokens = 11
growth = "turns"
"""
CELLS = {
    "turns": TURNS + "restart = 'clean'\nexpect = 'ssd'",
    "concurrent branches with quantised KV": """
        kv_type = "q8_0"
        segment_tokens = 64
        prefix_tokens = 200
        suffix_tokens = 56
        growth = "branches"
        concurrency = 3
        expect = "ram"
    """,
    "trace": "segment_tokens = 16\ntrace = 'trace.jsonl'\nrestart = 'crash'\nexpect = 'ssd'",
}


@pytest.fixture
def gate(tmp_path, model):
    def run(cell, environment=""):
        (tmp_path / "plan.toml").write_text(PLAN + cell)
        candidate = tmp_path / "candidate"
        candidate.write_text(f"#!/bin/sh\n{environment} exec '{BIN_DIR / 'kvtierd'}' \"$@\"\n")
        candidate.chmod(0o700)
        command = [BIN_DIR / "kvtier-bench", "gate", tmp_path / "plan.toml", "--repeats", "1"]
        command += ["--out", tmp_path / "out", "--inputs", model.parent, "--python", sys.executable]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True)

    with (model.parent / "trace.jsonl").open("w") as trace:
        for turn in range(12):
            ids = [100 * (turn % 2) + block for block in range(5 + turn)]
            print(
                json.dumps({"input_length": 512 * len(ids) + 45 * turn, "hash_ids": ids}),
                file=trace,
            )
    return run


@pytest.mark.parametrize("cell", CELLS)
def test_every_arm_gives_the_same_logits_and_kv_also_through_both_faults(gate, tmp_path, cell):
    ran = gate(CELLS[cell])
    assert ran.returncode == 3, ran.stdout  # One repeat has no interval.
    for check in ("Samples", "Outputs", "Tiers", "Corruption", "Fallback"):
        assert f"| {check} | pass |" in ran.stdout
    assert "| real | llama.cpp | measured |" in ran.stdout

    lines = map(json.loads, (tmp_path / "out/samples.jsonl").read_text().splitlines())
    runs = [line["run"] for line in lines if "run" in line]
    timed = {run["arm"]: run["batches"][1] for run in runs if run["trial"] == "timed"}
    assert len(set(timed["cold"]["output"])) == 8
    assert sum(timed["cold"]["restored_tokens"]) == 0
    assert sum(timed["candidate"]["restored_tokens"]) > sum(timed["cold"]["prompt_tokens"]) / 3


def test_one_wrong_byte_of_kv_rejects_the_candidate(gate):
    plant = BIN_DIR.parent / "test-gate/libkvtier_gate_plant.so"
    ran = gate(TURNS + "expect = 'ram'", f"PLANT=wrong LD_PRELOAD='{plant}'")
    assert ran.returncode == 1
    assert "| Outputs | fail | real, candidate, repeat 1: the output of request" in ran.stdout
