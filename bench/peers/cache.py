"""What the benchmark asks of a cache, and the helpers that the peers' drivers share."""

import abc
import os
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from .work import Buffer, Prefix, Shape

TIMEOUT_SECONDS = 60
CORES = min(len(os.sched_getaffinity(0)), 8)

Request = TypeVar("Request")


@dataclass(frozen=True)
class Setup:
    bin_dir: Path
    directory: Path
    """This cache's own, on the disk under test."""
    ram_bytes: int
    ssd_bytes: int

    @property
    def ssd_dir(self) -> Path:
        return self.directory / "ssd"


class Cache(abc.ABC, Generic[Request]):
    """One way to use one cache. Calls raise unless they did all of their work.

    There is no `close`: a cache ends with its worker's process group.
    """

    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        self.setup = setup
        self.buffer = buffer
        self.workers = 1
        self._crowd = ThreadPoolExecutor(1)
        self._servers: list[subprocess.Popen[bytes]] = []

    @abc.abstractmethod
    def version(self) -> str: ...

    def use_shape(self, shape: Shape) -> None:
        """Untimed, while the cache is empty: the next prefixes have this shape."""

    def use_workers(self, workers: int) -> None:
        """Untimed: `restore_all` has this many workers, each a thread that is already running."""
        self.workers = workers
        self._crowd.shutdown()
        self._crowd = ThreadPoolExecutor(workers)
        all_started = threading.Barrier(workers)
        list(self._crowd.map(lambda _: all_started.wait(), range(workers)))

    @abc.abstractmethod
    def prepare(self, prefix: Prefix, worker: int) -> Request:
        """Untimed, before each publish and restore: works out its keys and places."""

    @abc.abstractmethod
    def publish(self, request: Request) -> None:
        """Returns when the prefix can be restored and the buffer reused."""

    @abc.abstractmethod
    def restore(self, request: Request) -> None:
        """Looks the prefix up, and returns when it is in the buffer."""

    def restore_all(self, queues: Sequence[Sequence[Request]]) -> None:
        """The workers run at once, and each restores the requests of its queue one by one."""

        def work(queue: Sequence[Request]) -> None:
            for request in queue:
                self.restore(request)

        if len(queues) == 1:
            work(queues[0])
        else:
            list(self._crowd.map(work, queues))

    @abc.abstractmethod
    def discard(self, request: Request) -> None:
        """Removes the prefix, which is the only one, from every tier."""

    def server_pids(self) -> list[int]:
        return [server.pid for server in self._servers]

    def start_server(self, *command: str | Path, env: Mapping[str, str] | None = None) -> None:
        self._servers.append(subprocess.Popen(command, env={**os.environ, **(env or {})}))

    def wait_until(self, what: str, done: Callable[[], bool], interval: float = 0.005) -> None:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not done():
            for server in self._servers:
                if server.poll() is not None:
                    raise RuntimeError(f"its server exited with {server.returncode} before {what}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"{TIMEOUT_SECONDS} s passed before {what}")
            time.sleep(interval)


class TieredCache(Cache[Request]):
    """A cache that writes what is published to `setup.ssd_dir` as well."""

    @abc.abstractmethod
    def await_writes(self, published: Sequence[Request]) -> float:
        """Returns when the prefixes are in files, synced or not.

        The result is the seconds spent waiting for a timer, which are not held against the cache.
        """

    @abc.abstractmethod
    def empty_ram(self, request: Request) -> None:
        """Leaves the prefix, which is the only one, on the SSD alone."""


class Batches:
    """Spreads a prefix over threads, which is how the peers get to use every core."""

    def __init__(self, threads: int, batch_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._batch_bytes = batch_bytes

    def run(self, prefix: Prefix, workers: int, work: Callable[[slice], None]) -> None:
        """A worker that has less than two cores to itself does its batches on its own thread."""
        cores = max(1, CORES // workers)
        step = max(1, min(self._batch_bytes // prefix.shape.segment_bytes, len(prefix) // cores))
        batches = [slice(at, at + step) for at in range(0, len(prefix), step)]
        list((self._pool.map if workers == 1 or cores > 1 else map)(work, batches))


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)
