"""The C++ example builds against the installed client, and restores what it published."""

import os
import shutil
import subprocess
import sys

import pytest
from support import BIN_DIR, ROOT


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    work = tmp_path_factory.mktemp("example")
    prefixes = f"-DCMAKE_PREFIX_PATH={work}/prefix;{sys.prefix}/llama"
    for arguments in (
        ["--install", BIN_DIR.parent, "--component", "client", "--prefix", work / "prefix"],
        ["-G", "Ninja", "-S", ROOT / "client/llama_cpp_example", "-B", work, prefixes],
        ["--build", work],
    ):
        subprocess.run(["cmake", *arguments], check=True)
    return work / "llama-cpp-example"


def run(example, model, daemon, **env):
    env = {**os.environ, "KVTIER_RUNTIME_DIR": str(daemon.runtime_dir), **env}
    return subprocess.run([example, model, "0123456789" * 50], env=env, capture_output=True)


def test_logits_are_equal_without_a_daemon_and_from_ram_and_ssd(example, model, model_of, daemon):
    def lines(path=model):
        ran = run(example, path, daemon)
        assert ran.returncode == 0, ran.stderr
        return ran.stdout.decode("latin-1").rsplit("\n", 3)[:3]

    daemon.kill()
    *expected, summary = lines()
    assert len(expected[0]) >= 16 and summary == "restored 0 segments, published 0"
    daemon.start()
    assert lines() == [*expected, "restored 0 segments, published 8"]
    assert lines() == [*expected, "restored 7 segments, published 0"]
    daemon.command("flush")
    daemon.start()
    assert lines() == [*expected, "restored 7 segments, published 0"]
    *other, summary = lines(model_of(seed=1))
    assert other != expected and summary == "restored 0 segments, published 8"


def test_other_kernels_miss(example, model, daemon, tmp_path):
    libraries = shutil.copytree(f"{sys.prefix}/llama/lib", tmp_path / "lib", symlinks=True)
    run(example, model, daemon)
    assert b"restored 7" in run(example, model, daemon, LD_LIBRARY_PATH=libraries).stdout
    with open(libraries / "libggml-cpu.so", "ab") as library:
        library.write(b"patched")
    assert b"restored 0" in run(example, model, daemon, LD_LIBRARY_PATH=libraries).stdout


@pytest.mark.parametrize("architecture", ["gemma2", "mamba", "lfm2"])
def test_other_kinds_of_model_get_a_message(example, model_of, daemon, architecture):
    ran = run(example, model_of(architecture), daemon)
    assert ran.returncode == 1 and b"without window or recurrent layers" in ran.stderr
