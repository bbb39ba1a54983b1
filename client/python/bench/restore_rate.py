"""Compares a restore from RAM by the Python client with one by the C++ client.

Each round runs `kvtier-bench speed` and the same restore in Python, in alternating order: from the
lookup until the bytes are in a pre-touched region, whose blocks lie in random order. It also
compares Python's `store` with its `publish`.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import numpy.typing as npt
from timing import add_bin_dir, positive, spread

import kvtier
from kvtier.testing import Daemon

MIB = 1 << 20
SEGMENT_MIBS = (1, 32)  # Those of kvtier-bench.
REPEATS = 5

Rates = dict[tuple[str, int], float]
"""Median GB/s, by call and segment size."""


def measure_cpp(bin_dir: Path, mibs: int) -> Rates:
    command = [f"{bin_dir}/kvtier-bench", "speed", "--only=ram_restore_vs_best_copy", "--json"]
    command += [f"--prefix={mibs}MiB", f"--pairs={REPEATS}"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    return {
        ("C++ Load", row["segment_bytes"] // MIB): row["kvtier"]["gigabytes_per_second"]
        for row in report["comparisons"]
        if row["name"] == "ram_restore_vs_best_copy" and not row["variant"]
    }


def measure_python(bin_dir: Path, mibs: int) -> Rates:
    content = np.random.default_rng().integers(1 << 63, size=mibs * MIB // 8)
    rates: Rates = {}
    for segment, view in itertools.product(SEGMENT_MIBS, ("off", "on")):
        flags = ("--policy", "lru", "--ram", f"{2 * mibs}MiB", "--arena-view", view)
        with Daemon(bin_dir, *flags) as daemon, kvtier.Client(daemon.runtime_dir) as client:
            while daemon.command("status")["arena_touched_bytes"] < 2 * mibs * MIB:
                time.sleep(0.1)
            rows = content.reshape(mibs // segment, -1)
            for call, seconds in time_calls(client, rows, arena_view=view == "on").items():
                rates[call, segment] = content.nbytes / statistics.median(seconds[1:]) / 1e9
    return rates


def time_calls(
    client: kvtier.Client, content: npt.NDArray[np.int64], arena_view: bool
) -> dict[str, list[float]]:
    """The first time of each call is a warm-up."""
    space = client.open(kvtier.NamespaceSpec(model="speed", tokens_per_segment=256))
    keys = kvtier.hash_tokens(range(len(content)), 1)
    pages = kvtier.shared_array(content.shape, content.dtype)
    region = client.register_paged([pages])
    blocks = np.random.default_rng(0).permutation(len(content)).tolist()
    places = [kvtier.Placement(at, region, [block]) for at, block in enumerate(blocks)]
    targets = [kvtier.Segment(at, pages[block]) for at, block in enumerate(blocks)]
    pages[:] = content
    client.publish(space, keys, places).result()

    restores: dict[str, Callable[[kvtier.Lease], kvtier.LoadResult]] = {
        "Python load": lambda lease: client.load(lease, places).result(),
        "Python restore": lambda lease: client.restore(lease, targets),
    }
    stores: dict[str, Callable[[list[bytes]], kvtier.PublishResult]] = {
        "Python publish": lambda fresh: client.publish(space, fresh, places).result(),
        "Python store": lambda fresh: client.store(space, fresh, targets),
    }
    if arena_view:
        restores, stores = {"Python restore, --arena-view": restores["Python restore"]}, {}
    seconds = defaultdict(list)
    for _, (name, restore) in itertools.product(range(1 + REPEATS), restores.items()):
        pages[:] = 0
        started = time.perf_counter()
        with client.acquire(space, keys) as lease:
            result = restore(lease)
        seconds[name].append(time.perf_counter() - started)
        if result.valid_length != len(keys) or not np.array_equal(pages, content):
            sys.exit(f"{name} did not restore the right bytes: {result}")
    for repeat, (name, store) in itertools.product(range(1 + REPEATS), stores.items()):
        fresh = kvtier.hash_tokens(range(len(content)), 1, salt=f"{name} {repeat}")
        started = time.perf_counter()
        published = store(fresh)
        seconds[name].append(time.perf_counter() - started)
        if published.count(kvtier.Outcome.STORED) != len(keys):
            sys.exit(f"{name} did not store every segment: {published.error}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=positive, default=1024, help="a multiple of 32")
    parser.add_argument("--rounds", type=positive, default=5)
    add_bin_dir(parser)
    arguments = parser.parse_args()
    if arguments.mib % max(SEGMENT_MIBS):
        parser.error(f"--mib {arguments.mib} is not a multiple of {max(SEGMENT_MIBS)}")

    rounds: list[Rates] = []
    for number in range(arguments.rounds):
        rates: Rates = {}
        for measure in (measure_cpp, measure_python)[:: -1 if number % 2 else 1]:
            rates |= measure(arguments.bin_dir, arguments.mib)
        rounds.append(rates)

    print(f"A prefix of {arguments.mib} MiB; medians and ranges of {arguments.rounds} rounds.\n")
    print(f"{'':<30}{'segment':>8}  {'GB/s':<24}ratio")
    for call, segment in sorted(rounds[0], key=lambda key: key[::-1]):
        found = [rates[call, segment] for rates in rounds]
        baseline = "Python publish" if call in ("Python publish", "Python store") else "C++ Load"
        ratios = [rates[call, segment] / rates[baseline, segment] for rates in rounds]
        against = f"{spread(ratios)} of {baseline}" if call != baseline else ""
        print(f"{call:<30}{segment:>4} MiB  {spread(found):<24}{against}")


if __name__ == "__main__":
    main()
