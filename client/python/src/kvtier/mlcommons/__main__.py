"""Runs the MLCommons KV-cache benchmark, unmodified, with kvtier in place of its NVMe tier.

Exits with 0 if the benchmark, `kvtier check` and the check of the bytes all pass, with 1 if one
fails, with 2 for wrong usage, and with 3 if one has too little data.
"""

import argparse
import importlib
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from kvtier.client import Client
from kvtier.mlcommons.backend import KvtierBackend
from kvtier.mlcommons.summary import EXIT_CODES, FAIL, Json, lines, summarize

# The daemon evicts ahead of need, and holds entries that the benchmark has deleted. Whatever the
# benchmark still counts on must fit beside those.
_CAPACITY_SHARE = 0.75


class _AdminError(Exception):
    pass


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kvtier.mlcommons", description=__doc__)
    parser.add_argument(
        "--benchmark",
        type=Path,
        metavar="DIR",
        help="the folder kv_cache_benchmark of mlcommons/storage, unless it is installed",
    )
    parser.add_argument("--runtime-dir", metavar="DIR", help="the daemon's")
    parser.add_argument("--kvtier", default="kvtier", metavar="PATH", help="the kvtier command")
    parser.add_argument("--summary", type=Path, metavar="FILE", help="gets the summary as JSON")
    parser.add_argument("flags", nargs="*", metavar="-- FLAG", help="the benchmark's own flags")
    return parser


def _admin(arguments: argparse.Namespace, command: str) -> Json:
    words = [arguments.kvtier, command, "--json"]
    words += ["--runtime-dir", arguments.runtime_dir] if arguments.runtime_dir else []
    try:
        ran = subprocess.run(words, capture_output=True, text=True)
    except OSError as error:
        raise _AdminError(f"cannot run {words[0]} ({error}); name it with --kvtier") from None
    try:  # A check that does not pass has an answer, and an exit code other than 0.
        return dict(json.loads(ran.stdout))
    except ValueError:
        raise _AdminError(f"kvtier {command} failed: {ran.stderr.strip()}") from None


def _import_benchmark(parser: argparse.ArgumentParser, folder: Path | None) -> tuple[Any, Any]:
    if folder:
        sys.path.insert(0, str(folder))
    try:
        cache, cli = (importlib.import_module(f"kv_cache.{name}") for name in ("cache", "cli"))
    except ImportError as error:
        parser.error(
            f"cannot import the benchmark ({error}); install its requirements, and name its "
            "folder kv_cache_benchmark with --benchmark"
        )
    if not hasattr(cache, "NVMeBackend"):
        parser.error(f"{cache.__file__} has no NVMeBackend to replace; use version 3.0 of it")
    return cache, cli


def _complete(flags: list[str], status: Json) -> tuple[list[str], Path]:
    """Adds the flags that must suit kvtier, unless they are given. Also returns the result file."""
    slowest = int(status["tiers"][-1]["capacity_bytes"])
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--output", default=time.strftime("benchmark_results_%Y%m%d_%H%M%S.json"))
    output = parser.parse_known_args(flags)[0].output
    defaults = {
        # The benchmark's own upper tiers would keep the first 48 GiB from ever reaching kvtier.
        "--gpu-mem-gb": "0",
        "--cpu-mem-gb": "0",
        "--storage-capacity-gb": str(slowest * _CAPACITY_SHARE / 2**30),
        "--output": output,
    }
    return [*itertools.chain(*defaults.items()), *flags], Path(output)


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    cache, cli = _import_benchmark(parser, arguments.benchmark)
    try:
        flags, output = _complete(arguments.flags, _admin(arguments, "status"))
    except _AdminError as error:
        sys.exit(str(error))

    with Client(arguments.runtime_dir) as client:
        if fault := client.check_daemon():
            sys.exit(str(fault))
        backend = KvtierBackend(client)
        # MultiTierCache builds its storage tier by this name, and takes none as an argument.
        cache.NVMeBackend = lambda *_, **__: backend
        sys.argv[1:] = flags
        cli.main()
        tally = backend.tally  # Before the client closes under threads that the benchmark left.
        try:
            _admin(arguments, "flush")  # So that the writes that are still queued count too.
            check = _admin(arguments, "check")
        except _AdminError as error:
            check = {"verdict": FAIL, "error": str(error)}

    summary = summarize(json.loads(output.read_text()), check, tally)
    print("", *lines(summary), sep="\n")
    if arguments.summary:
        arguments.summary.write_text(json.dumps(summary, indent=2) + "\n")
    return EXIT_CODES[summary["verdict"]]


if __name__ == "__main__":
    sys.exit(main())
