"""Draws the README's chart from a report that `./dev peers --json` printed."""

import argparse
import json
import lzma
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from .drivers import LIMIT, OURS
from .report import Json
from .tables import TITLES, case_of
from .turn import CROWD_RESTORE, PERSIST, PUBLISH, RAM_RESTORE, SSD_RESTORE
from .work import CROWDS, MIB, PAGED

# By how a driver's name begins. A product with several drivers is shown at its fastest.
_PRODUCTS = {
    OURS: "kvtier",
    "vllm": "vLLM offloading",
    "lmcache": "LMCache",
    "mooncake": "Mooncake",
    "redis": "Redis",
}
_PANELS = [
    *((step, PAGED.name) for step in (PUBLISH, RAM_RESTORE, PERSIST, SSD_RESTORE)),
    (CROWD_RESTORE, f"{max(CROWDS)} workers"),
]
_OUR_COLOUR, _PEER_COLOUR, _INK = "#2f74c0", "#b9bfc7", "#30363d"
_STYLE = {
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": _INK,
    "svg.fonttype": "none",  # Text stays text, which keeps the file small.
    "svg.hashsalt": "peers",  # The same samples give the same file.
}


def draw(report: Json, picture: Path) -> None:
    pyplot = import_module("matplotlib.pyplot")
    pyplot.rcParams.update(_STYLE)
    figure, panels = pyplot.subplots(
        1, len(_PANELS), figsize=(9.6, 2.7), sharey=True, layout="constrained"
    )
    for axes, (step, case) in zip(panels, _PANELS, strict=True):
        cell = [one for one in report["comparisons"] if (one["step"], case_of(one)) == (step, case)]
        axes.set_title(f"{TITLES[step]}\n{case}", loc="left", fontsize=9)
        _draw_cell(axes, cell, report)
    panels[0].set_yticks(range(len(_PRODUCTS)), _PRODUCTS.values())
    panels[0].set_ylim(len(_PRODUCTS) - 0.5, -0.5)
    figure.suptitle(
        f"GB/s for {report['prefix_bytes'] // MIB} MiB of KV in host memory; longer is faster",
        x=0.005,
        ha="left",
        fontweight="bold",
        fontsize=10,
    )
    figure.supxlabel(
        f"Medians and ranges of {report['rounds']} rounds on {report['machine']}. "
        "Dashed: the same copies and I/O with no cache. Each panel has its own scale.",
        x=0.005,
        ha="left",
        fontsize=8,
    )
    figure.savefig(picture, metadata={"Date": None})


def _draw_cell(axes: Any, cell: Sequence[Json], report: Json) -> None:
    widest = max((one["gigabytes_per_second"]["max"] for one in cell), default=1)
    for row, product in enumerate(_PRODUCTS):
        rate = _fastest(cell, product)
        if rate is None:
            reason = "no SSD tier" if _fastest(report["comparisons"], product) else "not measured"
            axes.text(0.02 * widest, row, reason, va="center", fontsize=8)
            continue
        axes.barh(row, rate["median"], 0.7, color=_OUR_COLOUR if product == OURS else _PEER_COLOUR)
        axes.plot([rate["min"], rate["max"]], [row, row], color=_INK, linewidth=0.8)
        axes.text(1.03 * widest, row, f"{rate['median']:.1f}", va="center")
    if limit := _fastest(cell, LIMIT):
        axes.axvline(limit["median"], color=_INK, linestyle="--", linewidth=0.8)
    axes.set(xlim=(0, 1.35 * widest), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _fastest(cell: Sequence[Json], product: str) -> Json | None:
    rates = [one["gigabytes_per_second"] for one in cell if one["cache"].startswith(product)]
    return max(rates, key=lambda rate: rate["median"], default=None)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/peers chart", description=__doc__)
    parser.add_argument("samples", type=Path, help="a .json or .json.xz file")
    parser.add_argument("picture", type=Path, help="an .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        stored = arguments.samples.read_bytes()
        report = json.loads(
            lzma.decompress(stored) if arguments.samples.suffix == ".xz" else stored
        )
        draw(report, arguments.picture)
    except (OSError, ValueError, lzma.LZMAError) as error:
        parser.exit(1, f"cannot draw {arguments.samples}: {error}\n")


if __name__ == "__main__":
    main()
