"""The back end, and the launcher on a stand-in for the benchmark."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import BIN_DIR, damage, noise

import kvtier
from kvtier.mlcommons import KvtierBackend, Tally
from kvtier.mlcommons.summary import lines, summarize

STAND_IN = Path(__file__).with_name("mlcommons_stand_in")


@pytest.fixture
def backend(client):
    return KvtierBackend(client, segment_bytes=4096)


@pytest.mark.parametrize(
    "data",
    [
        noise((3, 2, 50, 2, 32)).view(np.float16),
        noise((100, 300)).T[::2],
        noise(8192),
        np.array(1.5),
        np.empty((4, 0), np.float32),
    ],
)
def test_an_array_comes_back_with_its_shape_type_and_bytes(backend, data):
    backend.write("key", data)
    found, timing = backend.read("key")
    assert (found.shape, found.dtype, found.tobytes()) == (data.shape, data.dtype, data.tobytes())
    assert timing.total == pytest.approx(timing.device + timing.host)
    assert backend.tally == Tally(writes=1, verified_reads=1, ram_read_bytes=data.nbytes)


def test_a_key_has_its_latest_bytes_until_it_is_deleted_or_cleared(backend):
    for seed in (1, 2):
        for key in ("one", "other"):
            backend.write(key, noise(9000, seed))
    assert np.array_equal(backend.read("one")[0], noise(9000, 2))
    for key, remove in {"one": lambda: backend.delete("one"), "other": backend.clear}.items():
        backend.read(key)
        remove()
        remove()
        with pytest.raises(KeyError):
            backend.read(key)
    assert backend.tally.lost_reads == 0


def test_a_key_stays_readable_while_it_is_written_again(backend, client, monkeypatch):
    store, meanwhile = client.store, []

    def read_and_store(*args, **options):
        meanwhile.append(backend.read("key")[0].tobytes())
        return store(*args, **options)

    backend.write("key", noise(9000, 1))
    monkeypatch.setattr(client, "store", read_and_store)
    backend.write("key", noise(9000, 2))
    assert meanwhile == [noise(9000, 1).tobytes()]


def test_an_entry_larger_than_the_daemons_ram_comes_back(start_daemon):
    daemon, data = start_daemon("--ram", "16MiB", "--ssd", "96MiB"), noise(40 << 20)
    with kvtier.Client(daemon.runtime_dir) as client:
        backend = KvtierBackend(client)
        backend.write("key", data)
        assert np.array_equal(backend.read("key")[0], data)


def test_after_a_crash_an_entry_comes_from_the_ssd_or_is_counted_as_lost(backend, daemon):
    backend.write("intact", noise(9000, 1))
    backend.write("damaged", noise(9000, 2))
    daemon.command("flush")
    daemon.kill()
    with pytest.raises(OSError, match="did not store 'late'"):
        backend.write("late", noise(10))
    damage(daemon.ssd_dir, noise(9000, 2)[5000:5100].tobytes())
    daemon.start()
    assert np.array_equal(backend.read("intact")[0], noise(9000, 1))
    with pytest.raises(KeyError, match="DAMAGED"):
        backend.read("damaged")
    tally = backend.tally
    assert (tally.failed_writes, tally.lost_reads, tally.ssd_read_bytes) == (1, 1, 9000)


def test_one_wrong_bit_fails_the_run(backend, client, monkeypatch):
    restore = client.restore

    def restore_wrongly(lease, targets, **options):
        result = restore(lease, targets, **options)
        targets[-1].data[-1] ^= 1
        return result

    backend.write("key", noise(9000))
    backend.read("key")
    monkeypatch.setattr(client, "restore", restore_wrongly)
    with pytest.raises(OSError, match="wrong bytes"):
        backend.read("key")
    bandwidth = {"name": "Bandwidth", "actual": "1.25", "unit": "GB/s", "passed": True}
    health = {"overall_status": "PASS", "criteria": [bandwidth]}  # Of the throughput profile.
    results = {"summary": {"cache_stats": {"storage_health": health}}}
    summary = summarize(results, {"verdict": "pass"}, backend.tally)
    assert (summary["benchmark"]["verdict"], summary["verdict"]) == ("pass", "fail")
    assert "1 verified, 0 lost, 1 wrong" in "\n".join(lines(summary))


@pytest.fixture
def small_daemon(start_daemon):
    """The stand-in writes about 130 MiB. A busy machine must not fail the latency limits."""
    limits = [f"--check-{name}-ms=60000" for name in ("ssd-write", "ssd-read", "ram")]
    return start_daemon("--ram", "16MiB", "--ssd", "96MiB", *limits)


@pytest.fixture
def launch(small_daemon, tmp_path):
    def launch(*flags, benchmark=STAND_IN, kvtier=BIN_DIR / "kvtier"):
        file = tmp_path / "summary.json"
        own = ["--runtime-dir", small_daemon.runtime_dir, "--kvtier", kvtier, "--summary", file]
        command = [sys.executable, "-m", "kvtier.mlcommons", *own, "--benchmark", benchmark]
        ran = subprocess.run([*command, "--", *flags], capture_output=True, text=True, cwd=tmp_path)
        return ran, json.loads(file.read_text()) if file.exists() else None

    return launch


def verdicts(summary):
    return [summary[part]["verdict"] for part in ("benchmark", "kvtier_check", "bytes")]


def test_a_run_larger_than_the_ssd_passes_with_reads_from_both_tiers(launch, tmp_path):
    ran, summary = launch()
    assert (ran.returncode, verdicts(summary)) == (0, ["pass"] * 3), ran.stdout
    assert summary["bytes"]["writes"] == 2 * 120
    assert summary["bytes"]["ram_read_bytes"] > 0 < summary["bytes"]["ssd_read_bytes"]
    assert "Storage Tier Read Device P95" in ran.stdout and "ssd_write_p95" in ran.stdout
    assert len(list(tmp_path.glob("benchmark_results_*.json"))) == 1


def test_writes_that_the_benchmark_does_not_time_count_in_the_daemons_check(launch):
    _, summary = launch("--cpu-mem-gb", "0.004")
    assert not any("Write" in each["name"] for each in summary["benchmark"]["criteria"])
    samples = {each["criterion"]: each["samples"] for each in summary["kvtier_check"]["findings"]}
    assert samples["ssd_write_p95"] >= summary["bytes"]["writes"] > 100


def test_a_run_that_never_reaches_kvtier_does_not_pass(launch):
    ran, summary = launch("--cpu-mem-gb", "1")
    assert (ran.returncode, verdicts(summary)) == (3, ["pass", "no data", "no data"])


def test_lost_entries_fail_a_run_that_the_benchmark_passes(launch, tmp_path):
    ran, summary = launch("--storage-capacity-gb", "1", "--max-requests=160", "--output=own.json")
    assert (ran.returncode, summary["benchmark"]["verdict"]) == (1, "pass")
    assert summary["bytes"]["lost_reads"] > 0
    assert (tmp_path / "own.json").exists()


def test_the_benchmarks_own_failure_fails_the_run(launch):
    ran, summary = launch("--limit-scale", "0")
    assert (ran.returncode, verdicts(summary)) == (1, ["fail", "pass", "pass"])


def test_a_daemon_that_dies_fails_a_run_that_the_benchmark_passes(launch, small_daemon):
    ran, summary = launch("--kill-halfway", str(small_daemon.pid))
    assert (ran.returncode, verdicts(summary)) == (1, ["pass", "fail", "fail"])


def test_a_run_without_requests_has_no_verdict(launch):
    ran, summary = launch("--max-requests", "0")
    assert (ran.returncode, verdicts(summary)) == (3, ["no data"] * 3)


def test_what_is_missing_is_named_before_the_run(launch, small_daemon, tmp_path):
    runs = {
        "--benchmark": launch(benchmark=tmp_path),
        "--kvtier": launch(kvtier=tmp_path / "absent"),
        "unrecognized arguments: --typo": launch("--typo"),
    }
    small_daemon.kill()
    runs["kvtier status failed"] = launch()
    for words, (ran, summary) in runs.items():
        assert (ran.returncode != 0, summary) == (True, None)
        assert words in ran.stderr.splitlines()[-1] and "Traceback" not in ran.stderr
