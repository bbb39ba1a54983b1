"""Measures what one batch of a staged GPU transfer costs the worker's Python thread.

The GPU is not timed, so the stand-in for the driver will do. A batch's bytes over that cost is the
rate at which the host alone would limit the pipeline.
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from timing import add_bin_dir, positive

import kvtier
from kvtier._pipelines import BATCH_BYTES
from kvtier.testing import Daemon

LAYERS = 64
PIECES = (4 << 10, 32 << 10, 512 << 10)
BATCHES = 8


def cpu_seconds(transfer: Callable[[], Any]) -> float:
    """Of the threads that hold the GIL: not gRPC's own, nor those of a stand-in for the GPU."""
    spent: list[float] = []
    run = threading.Thread.run

    def timed(thread: threading.Thread) -> None:
        run(thread)
        spent.append(time.thread_time())

    before, started = set(threading.enumerate()), time.thread_time()
    with mock.patch.object(threading.Thread, "run", timed):
        result = transfer().result()
        for thread in set(threading.enumerate()) - before:
            thread.join()
    if result.error:
        sys.exit(f"the transfer failed: {result.error}")
    return sum(spent) + time.thread_time() - started


def measure(client: kvtier.Client, piece: int, rounds: int) -> dict[str, float]:
    """Median seconds for each batch. A segment is one block of each layer."""
    count = BATCHES * BATCH_BYTES // (LAYERS * piece)
    planes = [kvtier.Plane(0, layer * count * piece, piece, piece) for layer in range(LAYERS)]
    memory = kvtier.DeviceMemory(BATCHES * BATCH_BYTES)
    space = client.open(kvtier.NamespaceSpec(model="cost", tokens_per_segment=16))
    seconds: dict[str, list[float]] = {"load": [], "publish": []}
    with client.register([memory], kvtier.Layout(count, planes)) as region:
        blocks = np.random.default_rng(0).permutation(count).tolist()
        places = [kvtier.Placement(at, region, [block]) for at, block in enumerate(blocks)]
        for number in range(1 + rounds):
            keys = kvtier.hash_tokens(range(count), 1, salt=f"{piece}/{number}")
            seconds["publish"].append(cpu_seconds(partial(client.publish, space, keys, places)))
            with client.acquire(space, keys) as lease:
                seconds["load"].append(cpu_seconds(partial(client.load, lease, places)))
    return {call: statistics.median(found[1:]) / BATCHES for call, found in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    add_bin_dir(parser)
    arguments = parser.parse_args()
    flags = ("--policy", "lru", "--ram", "512MiB", "--gpu-copy", "staged")
    print(f"{'':<8}{'piece':>9}{'CPU ms a batch':>16}{'ceiling, GB/s':>15}")
    with Daemon(arguments.bin_dir, *flags) as daemon, kvtier.Client(daemon.runtime_dir) as client:
        for piece in PIECES:
            for call, cost in measure(client, piece, arguments.rounds).items():
                ceiling = BATCH_BYTES / cost / 1e9
                print(f"{call:<8}{piece >> 10:>5} KiB{cost * 1e3:>16.2f}{ceiling:>15.0f}")


if __name__ == "__main__":
    main()
