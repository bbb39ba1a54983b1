"""Runs the same publishes and restores on kvtier and its peers, and checks the baselines by fio."""

import argparse
import json
import math
import os
import signal
import sys
import tempfile
from pathlib import Path

from . import kernel
from .drivers import DRIVERS, LIMIT, OURS
from .fio_check import check_baselines
from .report import to_json
from .rounds import run_rounds
from .tables import to_markdown
from .work import CROWDS, LARGE, MIB, SMALL

FIO = "fio"


def parse_arguments() -> argparse.Namespace:
    parts = [*DRIVERS, FIO]
    root = Path(__file__).resolve().parents[2]
    parser = argparse.ArgumentParser(prog="./dev peers", description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="size of the prefix (default: 1024)")
    parser.add_argument("--rounds", type=int, default=5, help="after one to warm up (default: 5)")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=parts,
        default=parts,
        metavar="PART",
        help=f"some of {', '.join(parts)}; {OURS} and {LIMIT} run beside any peer",
    )
    parser.add_argument(
        "--dir",
        type=Path,
        default=os.environ.get("TMPDIR") or "/var/tmp",
        help="a directory on the disk to measure (default: $TMPDIR or /var/tmp)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample")
    parser.set_defaults(bin_dir=Path(os.environ.get("KVTIER_BIN_DIR") or root / "build/bin"))
    arguments = parser.parse_args()

    unit = math.lcm(LARGE.segment_bytes, max(CROWDS) * SMALL.segment_bytes) // MIB
    if arguments.mib < 1 or arguments.mib % unit:
        parser.error(f"--mib {arguments.mib} is not a positive multiple of {unit}")
    if arguments.rounds < 1:
        parser.error(f"--rounds {arguments.rounds} is less than 1")
    if not arguments.dir.is_dir() or not os.access(arguments.dir, os.W_OK):
        parser.error(f"--dir {arguments.dir} is not a writable directory")
    if not (arguments.bin_dir / "kvtierd").exists():
        parser.error(f"{arguments.bin_dir} has no kvtierd; build it, or set KVTIER_BIN_DIR")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    try:
        kernel.use_loopback_alone()
    except OSError as error:
        sys.exit(str(error))
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    size, bin_dir = arguments.mib * MIB, arguments.bin_dir.resolve()
    names = [name for name in DRIVERS if name in (*arguments.only, OURS, LIMIT)]
    results, checks = {}, {}
    with tempfile.TemporaryDirectory(prefix="peers-", dir=arguments.dir.resolve()) as directory:
        if set(arguments.only) != {FIO}:
            results = run_rounds(names, bin_dir, Path(directory), size, arguments.rounds)
        if FIO in arguments.only:
            checks = check_baselines(bin_dir, Path(directory), size, arguments.rounds)

    report = to_json(size, arguments.rounds, results, checks)
    print(json.dumps(report, indent=2) if arguments.json else to_markdown(report))
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("interrupted")
