"""Gives each cache a process group of its own, which is frozen outside its turns.

That keeps the caches warm, yet lets no timer or background thread of one run during another's turn.
"""

import gc
import multiprocessing
import os
import signal
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .cache import TIMEOUT_SECONDS, Setup
from .drivers import DRIVERS
from .turn import Sample, take_turn
from .work import Buffer


class CacheFailed(Exception):
    """The cache did not start, or did not do its work right."""


class Worker:
    def __init__(self, name: str, setup: Setup, buffer_fd: int) -> None:
        setup.ssd_dir.mkdir(parents=True)
        self.log = setup.directory / "log"
        self.log.touch()
        self._pipe, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=self._serve, args=(name, setup, buffer_fd, far_end)
        )
        self._process.start()
        far_end.close()

    def await_start(self) -> str:
        """Returns the cache's version."""
        return str(self._answer())

    def take_turn(self, number: int, segment_bytes: int) -> dict[str, Sample]:
        self._signal(signal.SIGCONT)
        with suppress(BrokenPipeError):  # `_answer` says why.
            self._pipe.send((number, segment_bytes))
        return dict(self._answer())

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.kill()  # It may not lead a group yet.
        self._process.join()

    def _answer(self) -> Any:
        if not self._pipe.poll(3 * TIMEOUT_SECONDS):
            raise CacheFailed(f"no answer within {3 * TIMEOUT_SECONDS} s")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            self._process.join()
            raise CacheFailed(f"its worker exited with {self._process.exitcode}") from None
        self._signal(signal.SIGSTOP)
        if isinstance(answer, CacheFailed):
            raise answer
        return answer

    def _signal(self, number: signal.Signals) -> None:
        assert self._process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _serve(self, name: str, setup: Setup, buffer_fd: int, pipe: Connection) -> None:
        os.setsid()
        os.chdir(setup.directory)
        with self.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        try:
            cache = DRIVERS[name](setup, Buffer(buffer_fd))
            gc.freeze()  # Or a collection that walks all of torch could fall into a timed step.
            pipe.send(cache.version())
            while True:
                pipe.send(take_turn(cache, *pipe.recv()))
        except Exception as error:
            traceback.print_exc()
            pipe.send(CacheFailed(f"{type(error).__name__}: {error}"))
