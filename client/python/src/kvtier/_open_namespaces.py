"""The namespaces that one attachment has open."""

import logging
import threading
import weakref
from typing import NamedTuple

from kvtier import _background
from kvtier._attachment import Attachment
from kvtier._deadline import Deadline, never
from kvtier._scope import CHECK_SECONDS, Scope
from kvtier._warnings import warn_rarely
from kvtier.errors import CacheError, Code, detached
from kvtier.namespace import Namespace
from kvtier.v1 import cache_pb2 as pb

_NO_ANSWER = (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE, Code.CANCELLED)
_DENIAL_SECONDS = 10  # An operator can change a tenant's binding while the daemon runs.

_log = logging.getLogger("kvtier")


class _Use:
    """Lives for as long as a Namespace of its digest that the attachment has seen."""

    generation = -1  # What the daemon last answered.


class _Entry(NamedTuple):
    use: weakref.ref[_Use]
    closed: threading.Event


class _Denial(NamedTuple):
    error: CacheError
    until: Deadline


class OpenNamespaces:
    """Opens a namespace at its first use, and closes it after its last. Thread-safe."""

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._lock = threading.Lock()
        self._uses: weakref.WeakKeyDictionary[Namespace, _Use] = weakref.WeakKeyDictionary()
        self._entries: dict[bytes, _Entry] = {}
        self._denials: dict[str, _Denial] = {}
        """The latest for each tenant."""

    def open(self, space: Namespace, deadline: Deadline, chain: pb.Chain | None = None) -> None:
        """Stamps `chain` with the generation, so that its call cannot outlive an invalidation."""
        if (denial := self._denials.get(space.spec.tenant)) and denial.until.left:
            space.error = denial.error
            raise detached(denial.error)
        use = self._uses.get(space) or self._join(space, deadline)
        if use.generation != space.generation:
            try:
                use.generation = space.generation = self._send_open(space, deadline)
            except CacheError as error:
                if error.code == Code.PERMISSION_DENIED:
                    raise self.note_denial(space, error) from None
                if error.code not in _NO_ANSWER:
                    space.error = detached(error)
                    warn_rarely("kvtier gives misses for %r: %s", space.spec.model, error)
                raise
        space.error = None
        if chain is not None and space.generation is not None:
            chain.generation = space.generation

    def note_denial(self, space: Namespace, error: CacheError) -> CacheError:
        """Has the tenant's calls fail for a while without asking the daemon. Returns their error.

        It warns once. The name of a tenant can be a secret, so the warning names the model.
        """
        space.error = logged = CacheError(error.code, error.message, is_logged=True)
        with self._lock:
            is_news = space.spec.tenant not in self._denials
            self._denials[space.spec.tenant] = _Denial(logged, Deadline(_DENIAL_SECONDS))
        if is_news:
            _log.warning(
                "kvtier caches nothing for %r, because this process may not use its tenant: %s",
                space.spec.model,
                error,
            )
        return detached(logged)

    def _join(self, space: Namespace, deadline: Deadline) -> _Use:
        digest = space.id
        while True:
            with self._lock:
                entry = self._entries.get(digest)
                use = entry.use() if entry else _Use()
                if use and not entry:
                    watcher = weakref.ref(use, lambda _: self._close_later(digest))
                    self._entries[digest] = _Entry(watcher, threading.Event())
                if use:
                    self._uses[space] = use
                    return use
            # A close that is under way must not overtake the new open.
            if entry:
                self._await_close(entry, deadline)

    def _send_open(self, space: Namespace, deadline: Deadline) -> int:
        for entry in self._entries.copy().values():
            if not entry.use():  # Until it is closed, it counts against this worker's limit.
                self._await_close(entry, deadline)
        request = space.open_request()
        reply = self._attachment.call("OpenNamespace", request, pb.OpenNamespaceReply, deadline)
        return reply.generation

    def _await_close(self, entry: _Entry, deadline: Deadline) -> None:
        scope = Scope(self._attachment, deadline)
        while not entry.closed.wait(min(deadline.left, CHECK_SECONDS)):
            scope.check("the daemon")

    def _close_later(self, digest: bytes) -> None:
        if not self._attachment.closed:
            _background.defer(lambda: self._close(digest))

    def _close(self, digest: bytes) -> None:
        """It has no deadline, because a close that timed out could still take effect later."""
        try:
            request = pb.CloseNamespaceRequest(namespace_id=digest)
            self._attachment.call("CloseNamespace", request, pb.CloseNamespaceReply, never())
        finally:
            self._entries.pop(digest).closed.set()
