"""Puts three verdicts on one run side by side: the benchmark's, the daemon's and the bytes'."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from kvtier.mlcommons.backend import Tally

Json = dict[str, Any]

PASS, FAIL, NO_DATA = "pass", "fail", "no data"
EXIT_CODES = {PASS: 0, FAIL: 1, NO_DATA: 3}


def summarize(results: Mapping[str, Any], check: Json, tally: Tally) -> Json:
    """`results` is the benchmark's output, and `check` that of `kvtier check --json`."""
    # The benchmark writes no summary if no request ended, and passes a run without criteria.
    health = results.get("summary", {}).get("cache_stats", {}).get("storage_health", {})
    criteria = health.get("criteria", [])
    benchmark = _verdict(bool(criteria) and health["overall_status"] != "PASS", bool(criteria))
    faults = tally.failed_writes + tally.lost_reads + tally.wrong_reads
    parts = {
        "benchmark": {"verdict": benchmark, "criteria": criteria},
        "kvtier_check": check,
        "bytes": {"verdict": _verdict(faults > 0, tally.verified_reads > 0), **asdict(tally)},
    }
    verdicts = {part["verdict"] for part in parts.values()}
    return {"verdict": _verdict(FAIL in verdicts, verdicts == {PASS}), **parts}


def _verdict(failed: bool, has_data: bool) -> str:
    return FAIL if failed else PASS if has_data else NO_DATA


def lines(summary: Json) -> Iterator[str]:
    benchmark, check, tally = summary["benchmark"], summary["kvtier_check"], summary["bytes"]
    yield _row("MLCommons benchmark", benchmark["verdict"])
    for each in benchmark["criteria"]:
        value = _quantity(float(each["actual"]), each["unit"])
        yield _row(f"  {each['name']}", PASS if each["passed"] else FAIL, value)

    yield _row("kvtier check", check["verdict"], check.get("error", ""))
    for each in check.get("findings", ()):
        value = f"{_quantity(each['value'], each['unit'])}, " if each["value"] is not None else ""
        samples = f"{each['samples']} samples in the last {check['window_seconds']:g} s"
        yield _row(f"  {each['criterion']}", each["verdict"], value + samples)

    yield _row("Bytes", tally["verdict"], tally["first_fault"])
    yield f"  writes: {tally['writes']} stored, {tally['failed_writes']} failed"
    yield (
        f"  reads: {tally['verified_reads']} verified, {tally['lost_reads']} lost, "
        f"{tally['wrong_reads']} wrong; {tally['ram_read_bytes'] / 2**20:.0f} MiB came from RAM "
        f"and {tally['ssd_read_bytes'] / 2**20:.0f} MiB from the SSD"
    )
    yield _row("Verdict", summary["verdict"])


def _row(name: str, verdict: str, detail: str = "") -> str:
    return f"{name:<44}{verdict:<9}{detail}".rstrip()


def _quantity(value: float, unit: str) -> str:
    if unit == "ratio":
        return f"{value:.0%}"
    return f"{value * 1000:.1f} ms" if unit == "seconds" else f"{value:.1f} {unit}"
