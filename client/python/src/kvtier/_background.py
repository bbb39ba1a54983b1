"""Threads for work that must not block the caller, nor the interpreter's exit."""

import collections
import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from kvtier.errors import CacheError

Task = Callable[[], object]
Result = TypeVar("Result")

_IDLE_SECONDS = 2

_idle: list[queue.SimpleQueue[Task]] = []  # The inboxes of the threads that wait for a task.
_deferred: queue.SimpleQueue[Task] = queue.SimpleQueue()
_dispatching = threading.Lock()  # Taken for good by whoever starts the dispatcher.


def spawn(task: Task) -> threading.Thread:
    """Runs the task on a thread of its own. A CacheError ends it quietly."""
    thread = threading.Thread(target=_run, args=(task,), name="kvtier", daemon=True)
    thread.start()
    return thread


def run_soon(task: Task) -> None:
    """Like `spawn`, but reuses a thread that is idle, because a new one takes 0.1 ms to start."""
    if sys.is_finalizing():
        _idle.clear()  # Those threads will never run again.
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        spawn(functools.partial(_serve, inbox))
    inbox.put(task)


def _serve(inbox: queue.SimpleQueue[Task]) -> None:
    while task := _next_task(inbox):
        _run(task)
        del task  # It may hold the last reference to a lease or a region.
        _idle.append(inbox)


def _next_task(inbox: queue.SimpleQueue[Task]) -> Task | None:
    try:
        return inbox.get(timeout=_IDLE_SECONDS)
    except queue.Empty:
        pass
    try:
        _idle.remove(inbox)
    except ValueError:  # A caller has just taken this thread, and is about to give it a task.
        return inbox.get()
    return None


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

        run_soon(run)


class Backlog:
    """Runs tasks in order, on one thread at a time. When it is full, it drops the oldest."""

    def __init__(self, capacity: int) -> None:
        self._tasks: collections.deque[Task] = collections.deque(maxlen=capacity)
        self._working = threading.Lock()

    def add(self, task: Task) -> None:
        self._tasks.append(task)
        if self._working.acquire(blocking=False):
            defer(self._work)

    def _work(self) -> None:
        try:
            while self._tasks:
                _run(self._tasks.popleft())
        finally:
            self._working.release()
        if self._tasks and self._working.acquire(blocking=False):  # One came just before that.
            defer(self._work)


def defer(task: Task) -> None:
    """`run_soon` for finalizers, which can interrupt any thread and so must take no lock."""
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
        run_soon(task)
    except RuntimeError:  # No thread can be had, as during the interpreter's exit.
        _run(task)


def _run(task: Task) -> None:
    with contextlib.suppress(CacheError):
        task()


def _reset_in_child() -> None:
    global _deferred, _dispatching
    _deferred, _dispatching = queue.SimpleQueue(), threading.Lock()
    _idle.clear()


os.register_at_fork(after_in_child=_reset_in_child)
