"""Tells routers what the daemon holds, among vLLM's own KV events.

A thread follows the daemon's Watch stream. vLLM takes events only during a step, so that thread
wakes an idle engine, which then steps until nothing is left to tell.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, KVCacheEvent
from vllm.v1.engine import EngineCoreRequestType
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvtier import Client, Code, Namespace, Reset, Watch, WatchUpdate
from kvtier._engines.faults import FaultLog
from kvtier._engines.hooks import wrapped
from kvtier.vllm.adapters import Adapters
from kvtier.vllm.announcements import Announcements
from kvtier.vllm.block_events import BlockEvents
from kvtier.vllm.notes import NoteFormat

_POSITIONS_PER_STEP = 64


class RouterEvents:
    """For the scheduler's thread."""

    def __init__(
        self,
        core: EngineCore,
        client: Client,
        notes: NoteFormat,
        adapters: Adapters,
        faults: FaultLog,
    ) -> None:
        self._core: Any = core
        self._client = client
        self._notes = notes
        self._adapters = adapters
        self._faults = faults
        scheduler: Any = core.scheduler
        manager = scheduler.kv_cache_manager
        kind, window = manager.kv_cache_event_metadata[notes.group]
        events = BlockEvents(notes.group, notes.tokens_per_block, kind, window)
        self._announcements = Announcements(notes, events)
        self._lock = threading.Lock()
        self._watch: Watch | None = None
        self._reviewed_adapters = adapters.changes
        adapters.on_read = self._wake_engine
        self._has_begun = False
        self._hook = contextlib.ExitStack()
        self._hook.enter_context(wrapped(manager, "take_events", self._around_own_events))

    def follow(self, space: Namespace) -> None:
        """Withdraws all that was announced of any other namespace."""
        self._stop_watching()
        self._watch = watch = self._client.watch(space)
        threading.Thread(target=self._read, args=(watch,), name="kvtier-watch", daemon=True).start()

    def learn(self, key: bytes, note: bytes) -> None:
        with self._lock:
            self._announcements.learn(key, note)

    def learn_hit(self, request: Request, keys: Sequence[bytes]) -> int:
        """Takes the tokens of stored segments. Returns how many in a row have a note there."""
        with self._lock:
            for position, key in enumerate(keys):
                is_known = self._announcements.knows(key)
                if not is_known and (note := self._notes.write(request, position)):
                    self._announcements.learn(key, note)
            lacks = list(map(self._announcements.is_stored_without_note, keys))
        return lacks.index(True) if any(lacks) else len(keys)

    def want_a_step(self) -> bool:
        """A paused or sleeping engine must stay idle. It catches up when it resumes."""
        has_news = (
            not self._has_begun
            or self._announcements.are_behind
            or self._reviewed_adapters != self._adapters.changes
        )
        return has_news and not self._core.is_sleeping()

    def take(self) -> list[KVCacheEvent]:
        with self._lock:
            if self._reviewed_adapters != (changes := self._adapters.changes):
                self._reviewed_adapters = changes
                self._announcements.review_adapters()
            return self._announcements.take(_POSITIONS_PER_STEP)

    def close(self) -> None:
        self._stop_watching()
        self._hook.close()

    def _around_own_events(self, take: Callable[[], list[KVCacheEvent]]) -> list[KVCacheEvent]:
        """They precede ours in a batch. AllBlocksCleared has routers forget every medium."""
        events = take()
        if any(isinstance(event, AllBlocksCleared) for event in events):
            with self._lock:
                self._announcements.repeat_all()
        if not self._has_begun:  # A router may still believe this engine's previous run.
            self._has_begun = True
            return [AllBlocksCleared(), *events]
        return events

    def _stop_watching(self) -> None:
        with self._lock:
            watch, self._watch = self._watch, None
            self._announcements.apply(WatchUpdate(Reset.LOST))
        if watch:
            watch.close()

    def _read(self, watch: Watch) -> None:
        for update in watch:
            with self._lock:
                if watch is not self._watch:
                    return
                self._announcements.apply(update)
            self._wake_engine()
            # The client itself warns of a missing daemon.
            if update.error and update.error.code not in (Code.UNAVAILABLE, Code.CANCELLED):
                self._faults.note("watch for routers", update.error)

    def _wake_engine(self) -> None:
        """One that is busy, or has input waiting, asks `want_a_step` before it next goes idle."""
        # An engine in the user's process has no such queue.
        inputs = getattr(self._core, "input_queue", None)
        if inputs is not None and inputs.empty() and not self._core.scheduler.running:
            inputs.put_nowait((EngineCoreRequestType.WAKEUP, None))
