"""Runs the caches' turns one at a time, in an order that changes with each round."""

import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import kvtier

from . import turn
from .cache import Setup
from .turn import Cell, Sample
from .work import CROWDS, MIB, SHAPES, Shape
from .worker import CacheFailed, Worker

_LOG_LINES = 15


@dataclass
class Result:
    """A cache that failed has no samples, even from before that."""

    version: str = ""
    failure: str = ""
    samples: dict[Cell, list[Sample]] = field(default_factory=dict)
    """One for each round."""


def capacity(prefix_bytes: int) -> int:
    """Of every tier. Redis needs the most: it rounds values up by a quarter, and counts replies."""
    return prefix_bytes * 5 // 4 + 256 * MIB


def run_rounds(
    names: Sequence[str], bin_dir: Path, directory: Path, prefix_bytes: int, rounds: int
) -> dict[str, Result]:
    memory = kvtier.SharedMemory(prefix_bytes)
    size = capacity(prefix_bytes)
    contest = _Contest(rounds)
    try:
        for name in names:
            contest.enter(name, Setup(bin_dir, directory / name, size, size), memory.fileno())
        for shape in SHAPES:
            contest.run_shape(shape)
        contest.run_crowds()
    finally:
        contest.close()
    return contest.results


class _Contest:
    def __init__(self, rounds: int) -> None:
        self.results: dict[str, Result] = {}
        self._rounds = rounds
        self._workers: dict[str, Worker] = {}
        self._numbers = itertools.count(1)

    def enter(self, name: str, setup: Setup, buffer_fd: int) -> None:
        print(f"starting {name}", file=sys.stderr)
        self.results[name] = Result()
        self._workers[name] = Worker(name, setup, buffer_fd)
        with self._noting_failure(name):
            self.results[name].version = self._workers[name].await_start()

    def run_shape(self, shape: Shape) -> None:
        self._tell_all(turn.use_shape, shape)
        self._run(shape.name, lambda one: one.call(turn.take_turn, shape, next(self._numbers)))

    def run_crowds(self) -> None:
        """Comes last, because it leaves its prompts in the caches."""
        prompts = list(itertools.islice(self._numbers, max(CROWDS)))
        self._tell_all(turn.publish_prompts, prompts)
        self._run("many workers", lambda one: one.call(turn.take_crowd_turn, prompts))

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def _tell_all(self, function: Callable[..., None], argument: object) -> None:
        for name, worker in list(self._workers.items()):
            with self._noting_failure(name):
                worker.call(function, argument)

    def _run(self, title: str, take_turn: Callable[[Worker], dict[Cell, Sample]]) -> None:
        """An extra first round warms the caches up, and is not kept."""
        for index in range(self._rounds + 1):
            stage = f"round {index} of {self._rounds}" if index else "warming up"
            print(f"{title}: {stage}", file=sys.stderr)
            for name, worker in list(self._workers.items())[:: -1 if index % 2 else 1]:
                with self._noting_failure(name):
                    for cell, sample in take_turn(worker).items():
                        if index > 0:
                            self.results[name].samples.setdefault(cell, []).append(sample)

    @contextmanager
    def _noting_failure(self, name: str) -> Iterator[None]:
        try:
            yield
        except CacheFailed as failure:
            worker = self._workers.pop(name)
            worker.close()
            self.results[name].failure = str(failure)
            self.results[name].samples.clear()
            log = worker.log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
            print(f"{name} failed: {failure}", *log, sep="\n  ", file=sys.stderr)
