"""What the benchmark asks of a cache, and the helpers that the peers' drivers share."""

import abc
import os
import subprocess
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .work import Buffer, Prefix

TIMEOUT_SECONDS = 60
CORES = min(len(os.sched_getaffinity(0)), 8)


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


class Cache(abc.ABC):
    """One way to use one cache. Calls raise unless they did all of their work.

    There is no `close`: a cache ends with its worker's process group.
    """

    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        self.setup = setup
        self.buffer = buffer
        self._servers: list[subprocess.Popen[bytes]] = []

    @abc.abstractmethod
    def version(self) -> str: ...

    @abc.abstractmethod
    def prepare(self, prefix: Prefix) -> None:
        """Untimed, before each publish and restore: works out its keys and places."""

    @abc.abstractmethod
    def publish(self) -> None:
        """Returns when the prefix can be restored and the buffer reused."""

    @abc.abstractmethod
    def restore(self) -> None:
        """Looks the prefix up, and returns when it is in the buffer."""

    @abc.abstractmethod
    def discard(self) -> None:
        """Removes the prefix from every tier."""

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


class TieredCache(Cache):
    """A cache that writes what is published to `setup.ssd_dir` as well."""

    @abc.abstractmethod
    def await_writes(self) -> float:
        """Returns when the prefix is in files, synced or not.

        The result is the seconds spent waiting for a timer, which are not held against the cache.
        """

    @abc.abstractmethod
    def empty_ram(self) -> None:
        """Leaves the prefix on the SSD alone."""


class Batches:
    """Spreads a prefix over threads, which is how the peers get to use every core."""

    def __init__(self, threads: int, batch_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(threads)
        self._batch_bytes = batch_bytes

    def run(self, prefix: Prefix, work: Callable[[slice], None]) -> None:
        step = max(1, self._batch_bytes // prefix.segment_bytes)
        list(self._pool.map(work, [slice(at, at + step) for at in range(0, len(prefix), step)]))


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise RuntimeError(failure)
