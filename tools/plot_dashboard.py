"""Draws the dashboard's panels from a running Prometheus, for those who have no Grafana at hand.

It uses each panel's queries, legends, unit and stacking, with every variable set to All.
"""

import argparse
import json
import re
import time
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np

DASHBOARD = json.loads((Path(__file__).parent.parent / "deploy/grafana-dashboard.json").read_text())
VARIABLES = {"__rate_interval": "10s"} | {
    variable["name"]: variable.get("allValue") for variable in DASHBOARD["templating"]["list"]
}
UNITS = {
    "short": (1, ""),
    "percentunit": (100, "%"),
    "s": (1000, " ms"),
    "bytes": (2**-20, " MiB"),
    "Bps": (1e-6, " MB/s"),
}


def panels_of(wanted_row: str | None) -> Iterator[Any]:
    row = None
    for panel in DASHBOARD["panels"]:
        if panel["type"] == "row":
            row = panel["title"]
        elif wanted_row in (None, row):
            yield panel


def series_of(target: Any, prometheus: str, times: range) -> Iterator[tuple[str, list[float]]]:
    query = re.sub(r"\$(\w+)", lambda name: VARIABLES[name[1]], target["expr"])
    form = urlencode({"query": query, "start": times[0], "end": times[-1], "step": times.step})
    with urlopen(f"{prometheus}/api/v1/query_range?{form}") as reply:
        results = json.load(reply)["data"]["result"]
    legend = target["legendFormat"].replace("{{", "{").replace("}}", "}")
    for series in results:
        values = dict(series["values"])
        yield legend.format_map(series["metric"]), [float(values.get(at, "nan")) for at in times]


def draw(axes: Any, panel: Any, prometheus: str, times: range) -> None:
    style = panel["fieldConfig"]["defaults"]
    scale, unit = UNITS[style["unit"]]
    dashed = [override["matcher"]["options"] for override in panel["fieldConfig"]["overrides"]]
    seconds, floor = np.array(times) - times[0], np.zeros(len(times))
    for target in panel["targets"]:
        for name, samples in series_of(target, prometheus, times):
            values = np.array(samples) * scale
            if "stacking" in style.get("custom", {}):
                axes.fill_between(seconds, floor, floor + values, label=name, alpha=0.7, lw=0)
                floor = floor + np.nan_to_num(values)
            else:
                axes.plot(seconds, values, "--" if target["refId"] in dashed else "-", label=name)
    axes.set_title(panel["title"], loc="left")
    axes.set(xlim=(0, seconds[-1]), ylim=(0, style["max"] * scale if "max" in style else None))
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.yaxis.set_major_formatter("{x:g}" + unit)
    if not axes.has_data():
        axes.text(0.5, 0.5, style.get("noValue", "No data"), ha="center", transform=axes.transAxes)
        return
    axes.legend(loc="upper left", bbox_to_anchor=(-0.1, -0.14), ncols=2, frameon=False)


def plot(prometheus: str, seconds: int, picture: Path, row: str | None) -> None:
    times = range(int(time.time()) - seconds, int(time.time()), 2)
    panels = list(panels_of(row))
    if not panels:
        raise SystemExit(f"the dashboard has no row named {row!r}")
    pyplot = import_module("matplotlib.pyplot")
    pyplot.rcParams.update({"font.size": 8, "legend.fontsize": 7, "text.parse_math": False})
    lines = (len(panels) + 2) // 3
    figure = pyplot.figure(figsize=(11, 2.5 * lines))
    figure.subplots_adjust(0.06, 0.3 / lines, 0.98, 1 - 0.12 / lines, wspace=0.25, hspace=0.8)
    for number, panel in enumerate(panels, 1):
        draw(figure.add_subplot(lines, 3, number), panel, prometheus, times)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prometheus", help="such as http://127.0.0.1:9090")
    parser.add_argument("seconds", type=int, help="how far back to draw")
    parser.add_argument("picture", type=Path)
    parser.add_argument("row", nargs="?", help="the title of one row of panels")
    plot(**vars(parser.parse_args()))
