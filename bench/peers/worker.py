"""Gives each cache a process group of its own, which is frozen outside its turns.

That keeps the caches warm, yet lets no timer or background thread of one run during another's turn.
"""

import gc
import multiprocessing
import os
import signal
import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from .cache import TIMEOUT_SECONDS, Setup
from .drivers import DRIVERS
from .work import Buffer

# The peers get what kvtier arranges for itself: huge pages for pools, and streaming stores, which
# memcpy then uses from just over 16 KiB, the least that glibc allows.
_GLIBC_TUNABLES = "glibc.malloc.hugetlb=1:glibc.cpu.x86_non_temporal_threshold=0x4100"

Answer = TypeVar("Answer")


class CacheFailed(Exception):
    """The cache did not start, or did not do its work right."""


class Worker:
    def __init__(self, name: str, setup: Setup, buffer_fd: int) -> None:
        setup.ssd_dir.mkdir(parents=True)
        self.log = setup.directory / "log"
        self._pipe, far_end = multiprocessing.Pipe()
        program = f"from {__name__} import serve; serve({far_end.fileno()})"
        with far_end, self.log.open("ab") as log:
            self._process = subprocess.Popen(
                [DRIVERS[name].python, "-c", program],
                stdout=log,
                stderr=log,
                cwd=setup.directory,
                env={**os.environ, "GLIBC_TUNABLES": _GLIBC_TUNABLES},
                pass_fds=(far_end.fileno(), buffer_fd),
                start_new_session=True,
            )
        self._send((name, setup, buffer_fd))

    def await_start(self) -> str:
        """Returns the cache's version."""
        return str(self._answer())

    def call(self, function: Callable[..., Answer], *arguments: object) -> Answer:
        """Runs `function(cache, *arguments)` in the worker."""
        self._signal(signal.SIGCONT)
        self._send((function, arguments))
        answer: Answer = self._answer()
        return answer

    def close(self) -> None:
        self._signal(signal.SIGKILL)
        self._process.wait()

    def _send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # `_answer` says why.
            self._pipe.send(message)

    def _answer(self) -> Any:
        if not self._pipe.poll(3 * TIMEOUT_SECONDS):
            raise CacheFailed(f"no answer within {3 * TIMEOUT_SECONDS} s")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise CacheFailed(f"its worker exited with {self._process.wait()}") from None
        self._signal(signal.SIGSTOP)
        if isinstance(answer, CacheFailed):
            raise answer
        return answer

    def _signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def serve(pipe_fd: int) -> None:
    """The worker's side."""
    del os.environ["GLIBC_TUNABLES"]  # They are for the worker, not for its servers.
    pipe = Connection(pipe_fd)
    try:
        name, setup, buffer_fd = pipe.recv()
        cache = DRIVERS[name].start(setup, Buffer(buffer_fd))
        gc.freeze()  # Or a collection that walks all of torch could fall into a timed step.
        pipe.send(cache.version())
        while True:
            function, arguments = pipe.recv()
            pipe.send(function(cache, *arguments))
    except Exception as error:
        traceback.print_exc()
        pipe.send(CacheFailed(f"{type(error).__name__}: {error}"))
