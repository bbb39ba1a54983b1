"""The package as a user gets it, the manual's examples, and the benchmarks at a small size."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pretrained_worker import MODEL
from support import BIN_DIR, ROOT
from tiny_models import save_with_tokenizer

PACKAGE = ROOT / "client/python"


def run(*command, **env):
    ran = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | env)
    assert ran.returncode == 0, ran.stdout
    return ran.stdout


def first_example(page):
    return re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_installed_from_a_git_url_it_runs_the_manuals_example_without_torch(daemon, tmp_path):
    ignored = shutil.ignore_patterns(".*", "__pycache__")
    shutil.copytree(PACKAGE, tmp_path / "repository/client/python", ignore=ignored)
    git = ["git", "-C", tmp_path / "repository", "-c", "user.name=t", "-c", "user.email=t@t"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(*git, *arguments)
    uv, venv = Path(sys.executable).with_name("uv"), tmp_path / "venv"
    run(uv, "venv", "--quiet", "--python", sys.executable, venv)
    url = f"git+file://{tmp_path}/repository#subdirectory=client/python"
    run(uv, "pip", "install", "--quiet", "--python", venv, f"kvtier @ {url}")
    assert list(venv.glob("lib/*/site-packages/kvtier/py.typed"))
    assert not list(venv.glob("lib/*/site-packages/torch"))

    example = (venv / "bin/python", "-c", first_example("using/python.md"))
    outputs = [run(*example, KVTIER_RUNTIME_DIR=daemon.runtime_dir) for _ in range(2)]
    assert outputs == ["restored 0, published 3\n", "restored 3, published 0\n"]


@pytest.mark.timeout(600)
def test_the_example_for_transformers_hits_in_its_second_run_and_says_the_same(daemon):
    example = (sys.executable, "-c", first_example("using/transformers.md"))
    cold, warm = (run(*example, KVTIER_RUNTIME_DIR=daemon.runtime_dir) for _ in range(2))
    assert "restored 0 of 283" in cold
    assert warm == cold.replace("restored 0", "restored 256")


def test_the_example_for_mlcommons_verifies_its_read(daemon):
    example = (sys.executable, "-c", first_example("reference/mlcommons.md"))
    assert run(*example, KVTIER_RUNTIME_DIR=daemon.runtime_dir) == "(32, 2, 100, 8, 128) 1\n"


def test_the_drop_in_benchmark_gets_the_hits_and_misses_that_it_times(tmp_path):
    save_with_tokenizer(tmp_path)
    command = [sys.executable, PACKAGE / "bench/drop_in.py", f"--bin-dir={BIN_DIR}", "--rounds=1"]
    ran = subprocess.run([*command, "--model", tmp_path], capture_output=True, text=True)
    # A model this small misses the targets, which are for one whose passes take time.
    assert len(re.findall(r" (met|MISSED)$", ran.stdout, re.MULTILINE)) == 5, ran.stderr


def test_the_device_check_passes_on_the_cpu():
    output = run(sys.executable, PACKAGE / "bench/device_check.py", BIN_DIR, "--device", "cpu")
    assert output.count("ok: ") == 14


def test_the_restore_benchmark_compares_both_clients():
    output = run(
        sys.executable,
        PACKAGE / "bench/restore_rate.py",
        "--mib=32",
        "--rounds=1",
        f"--bin-dir={BIN_DIR}",
    )
    row = r"^Python load +\d+ MiB +[\d.]+ +[\d.]+ of C\+\+ Load$"
    assert len(re.findall(row, output, re.MULTILINE)) == 2


@pytest.mark.timeout(600)
def test_the_demo_shows_that_a_hit_evaluates_only_the_tail():
    options = ["--model", MODEL, "--tokens=260", "--rounds=1", "--threads=1", "--cache=64MiB"]
    output = run(sys.executable, PACKAGE / "bench/ttft.py", *options, f"--bin-dir={BIN_DIR}")
    assert re.findall(r"\d s +(\d+) ", output) == ["260", "260", "4", "4"]


@pytest.mark.timeout(600)
def test_the_demo_takes_the_device_path_between_two_users_in_separate_namespaces(tmp_path):
    save_with_tokenizer(tmp_path)
    options = ["--model", tmp_path, "--tokens=520", "--rounds=1", "--threads=1", "--cache=64MiB"]
    command = [sys.executable, PACKAGE / "bench/ttft.py", "--stand-in", f"--bin-dir={BIN_DIR}"]
    ran = subprocess.run([*command, *options], capture_output=True, text=True)
    if ran.stderr.startswith("--stand-in cannot run: "):
        pytest.skip(ran.stderr)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.findall(r"\d s +(\d+) ", ran.stdout) == ["520", "520", "8", "8"]
    assert re.findall(r"path to GPU-\S+: (\w+)", ran.stdout) == ["direct"]
    daemon, worker = (
        set(re.search(f"^{name}: (.*)", ran.stdout, re.MULTILINE)[1].split())
        for name in ("daemon", "worker")
    )
    assert (len(daemon - worker), len(worker - daemon)) == (5, 5)
    assert "user:[0]" not in daemon | worker
