"""Turns the samples into a JSON document, and that into Markdown."""

import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .drivers import OURS
from .fio_check import Check
from .rounds import Result, capacity
from .turn import PERSIST, PUBLISH, RAM_RESTORE, SSD_RESTORE, STEPS
from .work import GIB, MIB, SEGMENT_SIZES

Json = dict[str, Any]

_TITLES = {
    PUBLISH: "Publish",
    RAM_RESTORE: "Restore from RAM",
    PERSIST: "Persist",
    SSD_RESTORE: "Restore from SSD",
}


def to_json(
    prefix_bytes: int, rounds: int, results: dict[str, Result], checks: dict[str, Check]
) -> Json:
    failures = {name: result.failure for name, result in results.items()}
    failures |= {f"fio {direction}": check.failure for direction, check in checks.items()}
    versions = {name: result.version for name, result in results.items()}
    versions["fio"] = max((check.version for check in checks.values()), default="")
    return {
        "machine": _machine(),
        "prefix_bytes": prefix_bytes,
        "capacity_bytes": capacity(prefix_bytes),
        "rounds": rounds,
        "versions": {name: version for name, version in versions.items() if version},
        "failed": {name: failure for name, failure in failures.items() if failure},
        "comparisons": [
            _comparison(prefix_bytes, results, name, step, segment_bytes)
            for step in STEPS
            for segment_bytes in SEGMENT_SIZES
            for name, result in results.items()
            if (step, segment_bytes) in result.samples
        ],
        "baselines": [
            {
                "direction": direction,
                "speed_gigabytes_per_second": _spread(check.ours),
                "fio_gigabytes_per_second": _spread(check.fio),
                "ratio": _spread([a / b for a, b in zip(check.ours, check.fio, strict=True)]),
            }
            for direction, check in checks.items()
            if not check.failure
        ],
    }


def to_markdown(report: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = [
        f"{report['machine']}. A prefix of {report['prefix_bytes'] // MIB} MiB.",
        f"Versions: {versions or 'none known'}.",
    ]
    if report["comparisons"]:
        lines += ["", f"Medians and ranges; rounds: {report['rounds']}.", ""]
        lines += _comparison_table(report["comparisons"])
    if report["baselines"]:
        lines += ["", *_baseline_table(report["baselines"])]
    if report["failed"]:
        lines += ["", "Failed, and so not compared:", ""]
        lines += [f"- `{name}`: {failure}" for name, failure in report["failed"].items()]
    return "\n".join(lines)


def _comparison(
    prefix_bytes: int, results: dict[str, Result], name: str, step: str, segment_bytes: int
) -> Json:
    samples = results[name].samples[step, segment_bytes]
    ours = results[OURS].samples.get((step, segment_bytes))
    lead = None
    if ours and name != OURS:
        lead = _spread([a.seconds / b.seconds for a, b in zip(samples, ours, strict=True)])
    return {
        "step": step,
        "segment_bytes": segment_bytes,
        "cache": name,
        "gigabytes_per_second": _spread([prefix_bytes / one.seconds / 1e9 for one in samples]),
        "cpu_seconds": statistics.median(one.cpu_seconds for one in samples),
        "kvtier_lead": lead,
        "samples": [asdict(one) for one in samples],
    }


def _comparison_table(comparisons: Sequence[Json]) -> list[str]:
    """A row for each step and cache, with the segment sizes side by side."""
    header = ["Step", "Cache"]
    for size in SEGMENT_SIZES:
        header += [f"{size // MIB} MiB: GB/s", "CPU s", "kvtier's lead"]
    rows: dict[tuple[str, str], list[str]] = {}
    for one in comparisons:
        title = "" if any(step == one["step"] for step, _ in rows) else _TITLES[one["step"]]
        lead = one["kvtier_lead"]
        rows.setdefault((one["step"], one["cache"]), [title, f"`{one['cache']}`"]).extend(
            [
                _cell(one["gigabytes_per_second"]),
                f"{one['cpu_seconds']:.2f}",
                _cell(lead) if lead else "",
            ]
        )
    return _table(header, list(rows.values()))


def _baseline_table(baselines: Sequence[Json]) -> list[str]:
    columns = ("speed_gigabytes_per_second", "fio_gigabytes_per_second", "ratio")
    return _table(
        ["Baseline", "`speed`, GB/s", "fio, GB/s", "Ratio"],
        [[f"Direct {one['direction']}", *(_cell(one[at]) for at in columns)] for one in baselines],
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


def _spread(values: Sequence[float]) -> Json:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _cell(spread: Json) -> str:
    median, least, most = (f"{spread[at]:#.3g}".rstrip(".") for at in ("median", "min", "max"))
    return median if least == most else f"{median} ({least} to {most})"


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {next(models, platform.machine())}, {memory / GIB:.0f} GiB"
