"""Keeps the client attached to the daemon, across the daemon's restarts.

A background thread attaches, waits until that session ends, and tries again. It opens the client's
namespaces and registers its regions in each new session.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections.abc import Callable

from kvtier import _background
from kvtier._deadline import Deadline
from kvtier._region_memory import RegionMemory
from kvtier._session import Session
from kvtier._sockets import drop_inherited_sockets, find_daemon
from kvtier.errors import CacheError, Code, detached
from kvtier.namespace import Namespace

_RETRY_SECONDS = 0.25
_ATTEMPT_SECONDS = 2  # Once an attempt has hung for this long, calls stop waiting for it.
_REINTRODUCTION_SECONDS = 30

_log = logging.getLogger("kvtier")
_open: set[Connection] = set()


class Connection:
    """Thread-safe."""

    def __init__(self, runtime_dir: str | None, worker_name: str) -> None:
        self._runtime_dir = runtime_dir
        self._worker_name = worker_name
        self._changed = threading.Condition()
        self._state: Session | CacheError = _unavailable("the daemon has not answered yet")
        self._latest: Session | None = None  # Attached or not.
        self._closed = False
        self._attempt: Deadline | None = None
        self._attempt_wanted = True
        self._attempts_ended = 0
        self._known: list[weakref.ref[Namespace | RegionMemory]] = []
        _open.add(self)
        _background.start_dispatcher()
        self._attacher = _background.spawn(self._keep_attached)

    @property
    def is_closed(self) -> bool:
        return self._closed

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._state = _unavailable("the client has been closed")
            self._changed.notify_all()
        if self._latest:
            self._latest.close()
        self._attacher.join(_ATTEMPT_SECONDS)
        _open.discard(self)

    def current(self, deadline: Deadline) -> Session:
        """Returns the session, or tries to attach now if there is none.

        Raises CacheError if that fails, which it does at once when no daemon listens.
        """
        with self._changed:
            # An attempt that is under way may have looked just before the daemon came.
            awaited = self._attempts_ended + (2 if self._attempt else 1)
            while isinstance(self._state, CacheError):
                if self._closed or self._attempts_ended >= awaited:
                    raise detached(self._state)
                seconds = min(deadline.left, (self._attempt or deadline).left)
                if seconds == 0:
                    raise _unavailable("the daemon does not answer")
                if (
                    self._attempts_ended + bool(self._attempt) < awaited
                    and not self._attempt_wanted
                ):
                    self._attempt_wanted = True
                    self._changed.notify_all()
                self._changed.wait(seconds)
            return self._state

    def attached(self) -> Session | None:
        """Takes no lock, so finalizers may call it."""
        state = self._state
        return state if isinstance(state, Session) else None

    def later(self, task: Callable[[Session], object]) -> None:
        """Runs the task in the background if there is a session. Finalizers may call it."""
        if session := self.attached():
            _background.defer(lambda: task(session))

    def remember(self, item: Namespace | RegionMemory) -> None:
        """Has each later session open the namespace, or register the region, as it starts."""
        with self._changed:
            self._known = [*(known for known in self._known if known()), weakref.ref(item)]

    def disown(self) -> None:
        """Makes every call a miss in a forked child.

        The child has none of the parent's threads, and must not touch gRPC's objects.
        """
        self._changed = threading.Condition()
        self._closed = True
        self._state = _unavailable(
            "this client belongs to the parent process; create it after fork"
        )
        if self._latest:
            self._latest.disown()

    def _keep_attached(self) -> None:
        warned = False
        while self._begin_attempt():
            try:
                directory = self._runtime_dir or os.path.abspath(find_daemon())
                with contextlib.closing(Session(directory)) as session:
                    self._latest = session
                    if self._closed:
                        return
                    session.attach(self._worker_name)
                    self._runtime_dir = directory  # Its restart must not move us to another.
                    self._set_state(session)
                    _log.info("attached to the daemon in %r", self._runtime_dir)
                    warned = False
                    self._reintroduce(session)
                    session.await_end()
                    self._set_state(failure := _unavailable("the daemon has stopped"))
            except CacheError as error:
                self._set_state(failure := detached(error))
            if not warned and not self._closed:
                _log.warning("kvtier gives misses until it can attach: %s", failure)
                warned = True

    def _begin_attempt(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._attempt_wanted, _RETRY_SECONDS)
            self._attempt_wanted = False
            self._attempt = Deadline(_ATTEMPT_SECONDS)
            self._changed.notify_all()
            return not self._closed

    def _set_state(self, state: Session | CacheError) -> None:
        with self._changed:
            if not self._closed:
                self._state = state
            self._attempts_ended += bool(self._attempt)
            self._attempt = None
            self._changed.notify_all()

    def _reintroduce(self, session: Session) -> None:
        """What fails here is tried again, and reported, by the call that needs it."""
        deadline = Deadline(_REINTRODUCTION_SECONDS)
        for known in self._known:
            with contextlib.suppress(CacheError):
                if isinstance(item := known(), Namespace):
                    session.namespaces.open(item, deadline)
                elif item:
                    session.register(item, deadline)


def _unavailable(message: str) -> CacheError:
    return CacheError(Code.UNAVAILABLE, message)


def _close_all() -> None:
    for connection in list(_open):
        connection.close()


def _disown_all() -> None:
    for connection in _open:
        connection.disown()
    drop_inherited_sockets()


atexit.register(_close_all)
os.register_at_fork(after_in_child=_disown_all)
