"""Runs lookups so that a hit on this node never queues behind those that wait for a shared store.

A few threads keep up with a daemon that answers at once, and more would only compete with the
scheduler for the interpreter's lock. So more start only while a lookup is held up. When those are
all busy too, a lookup that is sure of a quick answer passes the queue.
"""

import contextlib
import functools
import queue
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from kvtier import _background

_STEADY_THREADS = 4
_MOST_EXTRA_THREADS = 60  # The daemon runs 64 fetches at a time.
_HELD_UP_SECONDS = 0.005


class _Job(NamedTuple):
    run: Callable[[], None]
    is_quick: Callable[[], bool]
    taken: threading.Lock


class LookupThreads:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._watched: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._running_since: dict[_Job, float] = {}
        self._extra_threads = threading.Semaphore(_MOST_EXTRA_THREADS)
        for work in (*[self._serve] * _STEADY_THREADS, self._watch):
            threading.Thread(target=work, name="kvtier-lookup", daemon=True).start()

    def add(self, run: Callable[[], None], is_quick: Callable[[], bool]) -> None:
        """Neither may raise. `is_quick` is called only if no thread can be had."""
        job = _Job(run, is_quick, threading.Lock())
        self._queue.put(job)
        self._watched.put(job)

    def close(self) -> None:
        self._queue.put(None)
        self._watched.put(None)

    def _serve(self, waits: bool = True) -> None:
        with contextlib.suppress(queue.Empty):
            while job := self._queue.get(waits):
                self._run(job)
                del job  # A lease ends with its last reference.
            self._queue.put(None)  # For the next thread.

    def _watch(self) -> None:
        while job := self._watched.get():
            self._hurry(job)
            del job

    def _hurry(self, job: _Job) -> None:
        while not job.taken.locked() and not self._is_any_held_up():
            time.sleep(_HELD_UP_SECONDS)
        if job.taken.locked():
            return
        if self._extra_threads.acquire(blocking=False):
            _background.defer(functools.partial(self._help_out, job))
        elif job.is_quick():
            self._run(job)

    def _is_any_held_up(self) -> bool:
        now = time.monotonic()
        return now - min(self._running_since.copy().values(), default=now) > _HELD_UP_SECONDS

    def _help_out(self, job: _Job) -> None:
        self._run(job)
        _background.defer(self._serve_the_backlog)  # This task would keep the job's lease.

    def _serve_the_backlog(self) -> None:
        self._serve(waits=False)
        self._extra_threads.release()

    def _run(self, job: _Job) -> None:
        if job.taken.acquire(blocking=False):
            self._running_since[job] = time.monotonic()
            job.run()
            del self._running_since[job]
