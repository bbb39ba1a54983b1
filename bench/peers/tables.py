"""Turns a report into Markdown."""

from collections.abc import Sequence

from .report import Json
from .turn import CROWD_RESTORE, PERSIST, PUBLISH, RAM_RESTORE, SSD_RESTORE
from .work import MIB

TITLES = {
    PUBLISH: "Publish",
    RAM_RESTORE: "Restore from RAM",
    PERSIST: "Persist",
    SSD_RESTORE: "Restore from SSD",
    CROWD_RESTORE: "Restore 64 prompts",
}


def to_markdown(report: Json) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    lines = [
        f"{report['machine']}. A prefix of {report['prefix_bytes'] // MIB} MiB.",
        f"Versions: {versions or 'none known'}.",
    ]
    if report["comparisons"]:
        lines += [
            f"Rounds: {report['rounds']}. Medians in GB/s, with kvtier's lead in brackets.",
            "A lead that misses its target is bold. --json gives ranges and CPU seconds too.",
            "",
            *_comparison_table(report["comparisons"]),
        ]
    if report["baselines"]:
        lines += ["", *_baseline_table(report["baselines"])]
    if report["failed"]:
        lines += ["", "Failed, and so not compared:", ""]
        lines += [f"- `{name}`: {failure}" for name, failure in report["failed"].items()]
    return "\n".join(lines)


def case_of(comparison: Json) -> str:
    """What tells a comparison's cell from the other cells of its step."""
    if comparison["step"] != CROWD_RESTORE:
        return str(comparison["shape"])
    return "1 worker" if comparison["workers"] == 1 else f"{comparison['workers']} workers"


def _comparison_table(comparisons: Sequence[Json]) -> list[str]:
    """A row for each cell, and a column for each cache."""
    caches = list(dict.fromkeys(one["cache"] for one in comparisons))
    cells: dict[tuple[str, str], dict[str, str]] = {}
    for one in comparisons:
        cells.setdefault((one["step"], case_of(one)), {})[one["cache"]] = _rate_and_lead(one)
    rows, previous = [], None
    for (step, case), figures in cells.items():
        title, previous = "" if step == previous else TITLES[step], step
        rows.append([title, case, *(figures.get(cache, "") for cache in caches)])
    return _table(["Step", "Case", *(f"`{cache}`" for cache in caches)], rows)


def _rate_and_lead(comparison: Json) -> str:
    rate = _figure(comparison["gigabytes_per_second"]["median"])
    if not comparison["kvtier_lead"]:
        return rate
    lead = comparison["kvtier_lead"]["median"]
    mark = "**" if comparison["target"] and lead < comparison["target"] else ""
    return f"{rate} ({mark}{lead:.2f}{mark})"


def _baseline_table(baselines: Sequence[Json]) -> list[str]:
    columns = ("speed_gigabytes_per_second", "fio_gigabytes_per_second", "ratio")
    return _table(
        ["Baseline", "`speed`, GB/s", "fio, GB/s", "Ratio"],
        [[f"Direct {one['direction']}", *(_range(one[at]) for at in columns)] for one in baselines],
    )


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


def _range(spread: Json) -> str:
    median, least, most = (_figure(spread[at]) for at in ("median", "min", "max"))
    return median if least == most else f"{median} ({least} to {most})"


def _figure(value: float) -> str:
    return f"{value:#.3g}".rstrip(".")
