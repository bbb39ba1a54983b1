"""Runs the raw SSD baselines of `kvtier-bench speed` and the same I/O in fio, in alternation."""

import json
import os
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .work import SHAPES

_RATIOS = {"read": "ssd_restore_vs_direct_read", "write": "ssd_persist_vs_direct_write"}
_MOST_PAIRS = 2  # Each `speed` restarts its daemon several times, which is slow.


@dataclass
class Check:
    """Rates are in GB/s, one for each pair."""

    ours: list[float] = field(default_factory=list)
    fio: list[float] = field(default_factory=list)
    version: str = ""
    failure: str = ""


def check_baselines(bin_dir: Path, directory: Path, size: int, rounds: int) -> dict[str, Check]:
    """By direction."""
    checks = {}
    for direction, ratio in _RATIOS.items():
        print(f"checking the {direction} baseline against fio", file=sys.stderr)
        try:
            check = Check(version=_output("fio", "--version").strip().removeprefix("fio-"))
            _fio("write", directory, size)  # Both sides work on a file that is already written.
            for pair in range(min(rounds, _MOST_PAIRS)):
                if pair % 2 == 0:
                    check.ours.append(_baseline(bin_dir, ratio, directory, size))
                # As many runs as `speed` has baselines, after one to warm up as it does.
                rates = [_fio(direction, directory, size) for _ in range(1 + len(SHAPES))]
                check.fio.append(statistics.median(rates[1:]))
                if pair % 2 == 1:
                    check.ours.append(_baseline(bin_dir, ratio, directory, size))
        except (OSError, RuntimeError) as error:
            check = Check(failure=str(error))
        checks[direction] = check
    return checks


def _baseline(bin_dir: Path, ratio: str, directory: Path, size: int) -> float:
    report = _output(
        *(f"{bin_dir}/kvtier-bench", "speed", "--json", f"--only={ratio}", "--pairs=1"),
        *(f"--prefix={size}B", f"--dir={directory}"),
    )
    rows = [row for row in json.loads(report)["comparisons"] if row["name"] == ratio]
    return statistics.median(float(row["baseline"]["gigabytes_per_second"]) for row in rows)


def _fio(direction: str, directory: Path, size: int) -> float:
    report = _output(
        *("fio", "--output-format=json", "--name=check", "--filename=fio-data"),
        *(f"--rw={direction}", f"--size={size}", "--overwrite=1", "--end_fsync=1"),
        *("--ioengine=io_uring", "--direct=1", "--bs=1M", "--iodepth=32"),
        *("--iodepth_batch_submit=32", "--iodepth_batch_complete_max=32"),
        cwd=directory,
        # Huge pages for its buffers: a disk may split a call whose pages are scattered.
        env={**os.environ, "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"},
    )
    figures = json.loads(report[report.index("{") :])["jobs"][0][direction]
    if figures["io_bytes"] != size:
        raise RuntimeError(f"fio moved {figures['io_bytes']} bytes, not {size}")
    return float(figures["bw_bytes"]) / 1e9


def _output(*command: str, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    ran = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)
    if ran.returncode != 0:
        raise RuntimeError(f"{Path(command[0]).name} failed: {' '.join(ran.stderr.split())}")
    return ran.stdout
