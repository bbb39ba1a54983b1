"""Turns the samples into a JSON document, with kvtier's lead over each peer and its target."""

import os
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .drivers import LIMIT, OURS
from .fio_check import Check
from .rounds import Result, capacity
from .turn import STEPS, Cell, Sample
from .work import GIB, PAGED

Json = dict[str, Any]

_TARGET = 1.0
_PAGED_TARGET = 1.25
_AT_THE_LIMIT = 0.9
"""A peer with this share of the rate without a cache leaves no room for `_PAGED_TARGET`."""


def to_json(
    prefix_bytes: int, rounds: int, results: dict[str, Result], checks: dict[str, Check]
) -> Json:
    failures = {name: result.failure for name, result in results.items()}
    failures |= {f"fio {direction}": check.failure for direction, check in checks.items()}
    versions = {name: result.version for name, result in results.items()}
    versions["fio"] = max((check.version for check in checks.values()), default="")
    cells = dict.fromkeys(cell for result in results.values() for cell in result.samples)
    return {
        "machine": _machine(),
        "prefix_bytes": prefix_bytes,
        "capacity_bytes": capacity(prefix_bytes),
        "rounds": rounds,
        "versions": {name: version for name, version in versions.items() if version},
        "failed": {name: failure for name, failure in failures.items() if failure},
        "comparisons": [
            _comparison(prefix_bytes, results, name, cell)
            for cell in sorted(cells, key=lambda cell: STEPS.index(cell.step))
            for name, result in results.items()
            if cell in result.samples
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


def _comparison(prefix_bytes: int, results: dict[str, Result], name: str, cell: Cell) -> Json:
    samples = results[name].samples[cell]
    ours, limit = (results[other].samples.get(cell) for other in (OURS, LIMIT))
    share = _lead(samples, limit) if limit else None
    target = None
    if name not in (OURS, LIMIT):
        has_room = share is None or share["median"] < _AT_THE_LIMIT
        target = _PAGED_TARGET if cell.shape == PAGED and has_room else _TARGET
    return {
        "step": cell.step,
        "shape": cell.shape.name,
        "workers": cell.workers,
        "cache": name,
        "gigabytes_per_second": _spread([prefix_bytes / one.seconds / 1e9 for one in samples]),
        "cpu_seconds": statistics.median(one.cpu_seconds for one in samples),
        "share_of_limit": share,
        "kvtier_lead": _lead(ours, samples) if ours and name != OURS else None,
        "target": target,
        "samples": [asdict(one) for one in samples],
    }


def _lead(samples: Sequence[Sample], others: Sequence[Sample]) -> Json:
    """Round by round, since the machine's speed drifts."""
    return _spread([b.seconds / a.seconds for a, b in zip(samples, others, strict=True)])


def _spread(values: Sequence[float]) -> Json:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {next(models, platform.machine())}, {memory / GIB:.0f} GiB"
