"""Threads for work that must not block the caller, nor the interpreter's exit."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvtier.errors import CacheError

Task = Callable[[], object]
Result = TypeVar("Result")

_deferred: queue.SimpleQueue[Task] = queue.SimpleQueue()
_dispatching = threading.Lock()  # Taken for good by whoever starts the dispatcher.


def spawn(task: Task) -> threading.Thread:
    """Runs the task on a thread of its own. A CacheError ends it quietly."""
    thread = threading.Thread(target=_run, args=(task,), name="kvtier", daemon=True)
    thread.start()
    return thread


class Running(Future[Result]):
    """A future that is running from the start, so that it always gets a result."""

    def __init__(self) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()

    def start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException as error:  # A bug must not leave the caller waiting for good.
                if not self.done():
                    self.set_exception(error)
                raise

        spawn(run)


def defer(task: Task) -> None:
    """`spawn` for finalizers, which can interrupt any thread and so must take no lock."""
    _deferred.put(task)


def start_dispatcher() -> None:
    """Deferred tasks run once this has been called in the process."""
    if _dispatching.acquire(blocking=False):
        spawn(_dispatch)


def _dispatch() -> None:
    while True:
        _start(_deferred.get())


def _start(task: Task) -> None:
    try:
        spawn(task)
    except RuntimeError:  # No thread can be had, as during the interpreter's exit.
        _run(task)


def _run(task: Task) -> None:
    with contextlib.suppress(CacheError):
        task()


def _reset_in_child() -> None:
    global _deferred, _dispatching
    _deferred, _dispatching = queue.SimpleQueue(), threading.Lock()


os.register_at_fork(after_in_child=_reset_in_child)
