"""Measures how fast the host alone could drive a staged GPU transfer.

Every size is divided by 256 and the copy kernel is not launched. The client and the daemon then
make the same calls and plan as many pieces as at full size, but hardly copy. So the stand-in for
the driver will do, and the rate is a ceiling that no GPU has confirmed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
from timing import add_bin_dir, positive

import kvtier
from kvtier._cuda.kernel import LARGEST_PIECE
from kvtier._pipelines import BATCH_BYTES
from kvtier.testing import Daemon

SCALE = 256
PLANES = 160  # K and V of a 70B model's layers.
PIECES = (4 << 10, 32 << 10, 128 << 10)
BATCHES = 32


def timed(transfer: Callable[[], Any]) -> tuple[float, float]:
    """Seconds, and the worker's CPU seconds."""
    started = time.perf_counter(), time.process_time()
    if error := transfer().result().error:
        sys.exit(f"the transfer failed: {error}")
    return time.perf_counter() - started[0], time.process_time() - started[1]


def measure(client: kvtier.Client, full_piece: int, rounds: int) -> None:
    """A segment is one block of each plane."""
    piece, count = full_piece // SCALE, BATCHES * (BATCH_BYTES // (PLANES * full_piece))
    planes = [kvtier.Plane(0, plane * count * piece, piece, piece) for plane in range(PLANES)]
    memory = kvtier.DeviceMemory(PLANES * count * piece)
    space = client.open(kvtier.NamespaceSpec(model="cost", tokens_per_segment=16))
    times: dict[str, list[tuple[float, float]]] = {"load": [], "publish": []}
    with client.register([memory], kvtier.Layout(count, planes)) as region:
        blocks = np.random.default_rng(0).permutation(count).tolist()
        places = [kvtier.Placement(at, region, [block]) for at, block in enumerate(blocks)]
        for number in range(1 + rounds):
            keys = kvtier.hash_tokens(range(count), 1, salt=f"{piece}/{number}")
            times["publish"].append(timed(partial(client.publish, space, keys, places)))
            with client.acquire(space, keys) as lease:
                times["load"].append(timed(partial(client.load, lease, places)))
    for call, found in times.items():
        seconds, cpu = (statistics.median(column) for column in zip(*found[1:], strict=True))
        ceiling = SCALE * memory.size / seconds / 1e9
        per_batch = f"{seconds / BATCHES * 1e3:>12.2f}{cpu / BATCHES * 1e3:>16.2f}"
        print(f"{call:<8}{full_piece >> 10:>4} KiB{per_batch}{ceiling:>15.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=15)
    add_bin_dir(parser)
    arguments = parser.parse_args()
    flags = ("--policy", "lru", "--ram", "256MiB", "--gpu-copy", "staged")
    print(f"{'':<8}{'piece':>8}{'ms a batch':>12}{'worker CPU ms':>16}{'ceiling, GB/s':>15}")
    with (
        mock.patch("kvtier._cuda.kernel.CopyKernel.launch", lambda *_: None),
        mock.patch("kvtier._cuda.kernel.LARGEST_PIECE", LARGEST_PIECE // SCALE),
        mock.patch("kvtier._gpu_staging.BATCH_BYTES", BATCH_BYTES // SCALE),
        Daemon(arguments.bin_dir, *flags) as daemon,
        kvtier.Client(daemon.runtime_dir) as client,
    ):
        for piece in PIECES:
            measure(client, piece, arguments.rounds)


if __name__ == "__main__":
    main()
