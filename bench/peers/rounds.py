"""Runs the caches' turns one at a time, in an order that changes with each round."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import kvtier

from .cache import Setup
from .turn import Sample
from .work import MIB, SEGMENT_SIZES
from .worker import CacheFailed, Worker

_LOG_LINES = 15


@dataclass
class Result:
    """A cache that failed has no samples, even from before that."""

    version: str = ""
    failure: str = ""
    samples: dict[tuple[str, int], list[Sample]] = field(default_factory=dict)
    """By step and segment size, one for each round."""

    def add(self, segment_bytes: int, turn: dict[str, Sample]) -> None:
        for step, sample in turn.items():
            self.samples.setdefault((step, segment_bytes), []).append(sample)


def capacity(prefix_bytes: int) -> int:
    """Of every tier. Redis needs the most: it rounds values up by a quarter, and counts replies."""
    return prefix_bytes * 5 // 4 + 256 * MIB


def run_rounds(
    names: Sequence[str], bin_dir: Path, directory: Path, prefix_bytes: int, rounds: int
) -> dict[str, Result]:
    """For each segment size, an extra first round warms the caches up, and is not kept."""
    results = {name: Result() for name in names}
    workers: dict[str, Worker] = {}
    numbers = itertools.count(1)
    memory = kvtier.SharedMemory(prefix_bytes)
    size = capacity(prefix_bytes)

    @contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except CacheFailed as failure:
            worker = workers.pop(name)
            worker.close()
            results[name].failure = str(failure)
            results[name].samples.clear()
            log = worker.log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            print(f"{name} failed: {failure}", *log, sep="\n  ", file=sys.stderr)

    try:
        for name in names:
            print(f"starting {name}", file=sys.stderr)
            setup = Setup(bin_dir, directory / name, ram_bytes=size, ssd_bytes=size)
            workers[name] = Worker(name, setup, memory.fileno())
            with noting_failure(name):
                results[name].version = workers[name].await_start()

        for segment_bytes in SEGMENT_SIZES:
            for index in range(rounds + 1):
                stage = f"round {index} of {rounds}" if index else "warming up"
                print(f"segments of {segment_bytes // MIB} MiB: {stage}", file=sys.stderr)
                for name in list(workers)[:: -1 if index % 2 else 1]:
                    with noting_failure(name):
                        turn = workers[name].take_turn(next(numbers), segment_bytes)
                        if index > 0:
                            results[name].add(segment_bytes, turn)
    finally:
        for worker in workers.values():
            worker.close()
    return results
