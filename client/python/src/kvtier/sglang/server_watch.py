"""Follows what SGLang does without telling a storage backend: updates of the weights, and flushes.

The model is in the scheduler's process, and every route to it is a request to the scheduler. All
ranks get those, so they agree without talking to each other.
"""

import functools
import secrets
from collections.abc import Callable
from typing import Any

from sglang.srt.managers import scheduler
from sglang.srt.managers.cache_controller import HiCacheController

from kvtier._engines.hooks import calling, wrap
from kvtier.sglang.media import bind_ids_to_content

# Any other request with "Weight" in its name counts as an update, even one of a later release.
_ONLY_READ_WEIGHTS = (
    "DestroyWeightsUpdateGroupReqInput",
    "GetWeightsByNameReqInput",
    "InitWeightsSendGroupForRemoteInstanceReqInput",
    "InitWeightsUpdateGroupReqInput",
    "SendWeightsToRemoteInstanceReqInput",
)
_READING_CHECKS = ("checksum", "compare", "raw_checksum", "snapshot")
_READING_CALLS = ("save_remote_model", "save_sharded_model")


class ServerWatch:
    """The scheduler's thread changes it, and the storage threads read `version`."""

    def __init__(self, has_served: bool) -> None:
        self.version: str | None = ""
        """Empty for the weights that the server started with, and otherwise a name that nobody else
        has. None while SGLang's own caches may hold pages of earlier weights."""
        self.has_missed_requests = has_served
        self._has_pages = has_served

    def note_pages(self) -> None:
        self._has_pages = True

    def note_update(self) -> None:
        self.version = None if self._has_pages else _private_name()

    def note_flush(self) -> None:
        self._has_pages = False
        if self.version is None:
            self.version = _private_name()

    def stop_sharing(self) -> None:
        if self.version is not None:
            self.version = _private_name()


@functools.cache
def server_watch() -> ServerWatch:
    """One for the process, so that it outlasts a detach of the backend."""
    dispatcher = vars(scheduler)["TypeBasedDispatcher"]  # Its own module differs by release.
    watch = ServerWatch(has_served=calling(dispatcher) is not None)

    def dispatch(method: Callable[..., Any], self: object, request: object) -> Any:
        if _may_change_weights(request):
            watch.note_update()  # First, because an update flushes before it returns.
        return method(self, request)

    def run_batch(method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        watch.note_pages()
        return method(*arguments, **options)

    def reset(method: Callable[..., None], self: object) -> None:
        method(self)  # It waits for the storage threads, and drops the pages that were queued.
        watch.note_flush()

    wrap(dispatcher, "__call__", dispatch)
    wrap(scheduler.Scheduler, "run_batch", run_batch)
    wrap(HiCacheController, "reset", reset)
    wrap(vars(scheduler)["MultimodalInputs"], "from_processor_output", bind_ids_to_content)
    return watch


def _may_change_weights(request: Any) -> bool:
    match name := type(request).__name__:
        case "CheckWeightsReqInput":
            return request.action not in _READING_CHECKS
        case "RpcReqInput":
            return request.method not in _READING_CALLS
        case "ResumeMemoryOccupationReqInput":
            return not request.tags or "weights" in request.tags
        case "CheckpointReqInput":
            return True
    return "Weight" in name and name not in _ONLY_READ_WEIGHTS


def _private_name() -> str:
    return f"private {secrets.token_hex(16)}"
