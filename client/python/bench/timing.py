"""What the benchmarks share."""

import argparse
import os
import statistics
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def add_bin_dir(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("KVTIER_BIN_DIR", ROOT / "build/bin")
    parser.add_argument("--bin-dir", type=Path, default=default, help="where kvtierd is")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def spread(values: Sequence[float]) -> str:
    """The median, and the range if there is one."""
    median = f"{statistics.median(values):.3g}"
    return f"{median} ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else median
