"""One worker's link to the daemon; docs/using/python.md has worked examples.

A segment is the KV cache of one run of tokens, and `keys` has one key for each segment of a prompt.
Positions and lengths count segments. A worker opens a namespace and registers its memory once.
For each request it then acquires a lease on the cached prefix, loads that, computes the rest and
publishes it.
"""

from __future__ import annotations

import math
import os
import sys
import weakref
from collections.abc import Mapping, Sequence

from kvtier import _background, _restore, _store
from kvtier._arrays import Array
from kvtier._calls import notes_of
from kvtier._channel import Reply
from kvtier._connection import Connection
from kvtier._deadline import Deadline
from kvtier._digest import as_bytes
from kvtier._region_memory import RegionMemory
from kvtier._session import Session, SessionScope
from kvtier._transfer import CudaStream
from kvtier.errors import CacheError, Code, detached
from kvtier.layout import Layout
from kvtier.leases import Lease, LeaseTable, LeaseToken, check_is_hit
from kvtier.load import PendingLoad
from kvtier.memory import SharedMemory
from kvtier.namespace import Namespace, NamespaceSpec
from kvtier.publish import PendingPublish
from kvtier.regions import Placement, Region, memory_of_arrays, memory_of_buffers
from kvtier.report import RequestReport
from kvtier.results import (
    Decline,
    Hit,
    LoadResult,
    PublishResult,
    failed_load,
    failed_publish,
    hit_of,
    miss_of,
)
from kvtier.segments import Payload, Segment
from kvtier.v1 import cache_pb2 as pb
from kvtier.views import View
from kvtier.watch import Watch

LOOKUP_SECONDS = 2.0
TRANSFER_SECONDS = 30.0

_MOST_QUEUED_COUNTS = 1024  # They pile up behind a hung daemon.
_REFUSALS = (
    Code.INVALID_ARGUMENT,
    Code.OUT_OF_RANGE,
    Code.RESOURCE_EXHAUSTED,
    Code.FAILED_PRECONDITION,
)


class Client:
    """A connection to the daemon that survives the daemon's absence and its restarts.

    When the cache fails, a call does not raise and does not outlast its timeout, which is in
    seconds. It returns a miss or a short result, whose `error` says why. While no daemon runs,
    calls return at once. When the daemon is back, the client attaches again by itself, and opens
    its namespaces and registers its regions there. Malformed arguments raise ValueError or
    TypeError.

    Thread-safe. Create it after any fork: in a child, the parent's client only gives misses.
    """

    def __init__(self, runtime_dir: str | os.PathLike[str] | None = None, worker_name: str = ""):
        """Without `runtime_dir` or $KVTIER_RUNTIME_DIR, it takes the user's own daemon or the
        system's, whichever it finds first. `worker_name` is for the daemon's log.
        """
        program = os.path.basename(sys.argv[0])[:48].encode(errors="replace").decode()
        name = worker_name or f"{program}[{os.getpid()}]"
        if len(name.encode()) > 256:
            raise ValueError(f"worker_name has {len(name.encode())} bytes; the limit is 256")
        named = runtime_dir or os.environ.get("KVTIER_RUNTIME_DIR")
        self._connection = Connection(os.path.abspath(named) if named else None, name)
        self._leases = LeaseTable(self._connection)
        self._counts = _background.Backlog(_MOST_QUEUED_COUNTS)
        weakref.finalize(self, _background.defer, self._connection.close).atexit = False

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends every call and frees all that this worker holds. `blocks_free` still resolves."""
        self._connection.close()

    @property
    def max_note_bytes(self) -> int:
        """The size of the largest note. Zero without a daemon that runs with --keep-notes."""
        session = self._connection.attached()
        return session.attached.limits.max_note_bytes if session else 0

    def check_daemon(self, timeout: float = LOOKUP_SECONDS) -> CacheError | None:
        """None if the daemon is there; otherwise why not."""
        try:
            self._connection.current(Deadline(timeout))
        except CacheError as error:
            return detached(error)
        return None

    def open(self, spec: NamespaceSpec, *, timeout: float = 10) -> Namespace:
        """Opens the namespace that `spec` describes. Workers with equal specs share segments.

        This never fails. If the daemon is absent or refuses, each later call tries again.
        """
        space = Namespace(spec)
        try:
            self._opened(space, Deadline(timeout))
        except CacheError:
            space.note_failed_open()
        self._connection.remember(space)
        return space

    def register_paged(
        self, tensors: Sequence[Array], block_axis: int | Sequence[int] = 0, *, timeout: float = 10
    ) -> Region:
        """Shares a paged cache: any views of `shared_tensor`s or `shared_array`s, or of one GPU.

        A segment's bytes are ordered by tensor, then by block, then by the other axes in index
        order. Raises ValueError for private host memory, and CacheError for a layout outside
        its memory and for what the daemon refuses. Device memory that cannot be shared is staged.
        """
        return self._add(memory_of_arrays(tensors, block_axis), timeout)

    def register(
        self,
        buffers: Sequence[SharedMemory | int | Array],
        layout: Layout | None = None,
        *,
        timeout: float = 10,
    ) -> Region:
        """Shares SharedMemory, sealed memfds by descriptor, or contiguous device arrays.

        Without a layout, the region is addressed by ranges only. Raises as `register_paged` does.
        """
        return self._add(memory_of_buffers(buffers, layout or Layout()), timeout)

    def probe(
        self,
        space: Namespace,
        keys: Sequence[bytes],
        *,
        have: int = 0,
        devices: Sequence[str] = (),
        timeout: float = LOOKUP_SECONDS,
    ) -> Hit:
        """Asks how long a prefix of `keys` is stored, without any effect on the cache.

        `have` is the length of the prefix that the engine already has.
        `devices` has, for each shard, the UUID of the GPU that will load it, or "" for none. Only
        their pools count as the GPU tier. The default is the GPU of this client's own regions.
        """
        request = pb.ProbeRequest(chain=space.chain(keys), have=have, devices=_listed(devices))
        try:
            _, reply = self._look_up("Probe", space, request, pb.ProbeReply, Deadline(timeout))
            return hit_of(reply)
        except CacheError as error:
            return Hit(have, error=detached(error))

    def acquire(
        self,
        space: Namespace,
        keys: Sequence[bytes],
        *,
        have: int = 0,
        tail_tokens: int = 0,
        request_id: str | bytes = b"",
        lease_seconds: float = 30,
        devices: Sequence[str] = (),
        timeout: float = LOOKUP_SECONDS,
    ) -> Lease:
        """Like `probe`, but also keeps the hit from being evicted until the lease ends.

        The hit is shorter than what is stored if the policy expects computing to be faster. Calls
        with the same `request_id` count as one request: they share one lease, and renew it.
        `tail_tokens` is the number of the prompt's tokens after the last key. The daemon's hit rate
        counts them as missed.
        """
        request = pb.AcquireRequest(
            chain=space.chain(keys),
            have=have,
            tail_tokens=tail_tokens,
            request_id=as_bytes(request_id),
            lease_milliseconds=math.ceil(lease_seconds * 1000),
            devices=_listed(devices),
        )
        deadline = Deadline(timeout)
        if request_id:
            self._leases.await_releases(deadline)
        try:
            session, reply = self._look_up("Acquire", space, request, pb.AcquireReply, deadline)
        except CacheError as error:
            return Lease(
                LeaseToken(0, have, have), Hit(have, error=detached(error)), self._connection
            )
        token = LeaseToken(reply.lease, have, reply.hit.length)
        ownership = self._leases.own(session, token.id) if token.id else None
        declined, miss = Decline(reply.declined), miss_of(reply.miss)
        return Lease(token, hit_of(reply), self._connection, ownership, declined, miss)

    def count_miss(self, space: Namespace, tokens: int, *, request_id: str | bytes = b"") -> None:
        """Has the daemon's hit rate count a request that computes `tokens` without a lookup.

        That is how a prompt goes that is shorter than a segment. The call returns at once, and the
        count is lost if the daemon is away or the client is closed first.
        """
        request = pb.AcquireRequest(
            chain=space.chain([]), tail_tokens=tokens, request_id=as_bytes(request_id)
        )
        if tokens:
            self._counts.add(
                lambda: self._look_up(
                    "Acquire", space, request, pb.AcquireReply, Deadline(LOOKUP_SECONDS)
                )
            )

    def join(self, token: Sequence[int]) -> Lease:
        """Lets this worker load by another worker's lease. Only that worker can release it."""
        token = LeaseToken(*token)
        return Lease(token, Hit(token.length), self._connection)

    def load(
        self,
        lease: Lease,
        placements: Sequence[Placement],
        *,
        shard: int = 0,
        timeout: float = TRANSFER_SECONDS,
        progress: bool = False,
        stream: CudaStream | None = None,
        layers: int = 0,
    ) -> PendingLoad:
        """Has the daemon copy leased segments straight into registered regions.

        This is the fastest way to restore. Keep the lease until the load has a result.

        On a GPU, the load comes after the work so far on `stream`, by default torch's current one.
        With `layers`, it goes through one region's planes as that many layers, and signals each.
        """
        request = pb.LoadRequest(lease=lease.token.id, shard=shard, progress=progress)
        deadline = Deadline(timeout)
        return PendingLoad(self._connection, lease, placements, request, deadline, stream, layers)

    def publish(
        self,
        space: Namespace,
        keys: Sequence[bytes],
        placements: Sequence[Placement],
        *,
        shard: int = 0,
        timeout: float = TRANSFER_SECONDS,
        stream: CudaStream | None = None,
        notes: Mapping[int, bytes] | None = None,
    ) -> PendingPublish:
        """Has the daemon store segments straight from registered regions.

        Pass as many of the prompt's keys as are known, even those of segments that are not being
        published: they link the new segments to their prefix.

        `notes` has, by position, bytes that the daemon keeps with the published segments and gives
        to `watch`. They are not sent to a daemon whose `max_note_bytes` is zero.
        """
        chain, deadline = space.chain(keys), Deadline(timeout)
        return PendingPublish(
            self._connection, space, chain, placements, shard, deadline, stream, notes_of(notes)
        )

    def restore(
        self,
        lease: Lease,
        targets: Sequence[Segment],
        *,
        shard: int = 0,
        timeout: float = TRANSFER_SECONDS,
        inline: bool = False,
    ) -> LoadResult:
        """Copies leased segments into any arrays, and never touches them after returning.

        Use it for memory that cannot be registered, or that must be free again by the deadline.
        It is slower than `load`, because the bytes pass through a staging area of the client's.
        `inline` sends the bytes inside gRPC messages, which is slower but shares no memory.
        """
        deadline = Deadline(timeout)
        payloads = [Payload(target, writing=True) for target in targets]
        if not payloads:
            return LoadResult(lease.token.have, error=lease.error)
        try:
            check_is_hit(lease)
            transfer = _restore.read if inline else _restore.restore
            return transfer(self._scope(deadline), lease, payloads, shard)
        except CacheError as error:
            return failed_load(lease.token.have, error)

    def store(
        self,
        space: Namespace,
        keys: Sequence[bytes],
        sources: Sequence[Segment],
        *,
        shard: int = 0,
        timeout: float = TRANSFER_SECONDS,
        inline: bool = False,
        notes: Mapping[int, bytes] | None = None,
    ) -> PublishResult:
        """Publishes segments from any arrays, by the way that `restore` takes, in reverse."""
        chain, deadline = space.chain(keys), Deadline(timeout)
        payloads = [Payload(source, writing=False) for source in sources]
        if not payloads:
            return PublishResult(())
        try:
            transfer = _store.write if inline else _store.store
            return transfer(self._scope(deadline), space, chain, payloads, shard, notes_of(notes))
        except CacheError as error:
            return failed_publish(len(payloads), error)

    def view(
        self,
        lease: Lease,
        first_position: int = 0,
        *,
        shard: int = 0,
        max_bytes: int = 0,
        gpu: bool = False,
        timeout: float = TRANSFER_SECONDS,
    ) -> View:
        """Leased segments as arrays: in place with --arena-view, and otherwise a private copy.

        `max_bytes` asks for a smaller view than the daemon allows.
        `gpu` views the GPU tier, with --share-gpu-pool. The work that reads it must have finished
        before the view is closed.
        """
        request = pb.ViewRequest(
            lease=lease.token.id,
            shard=shard,
            first_position=first_position,
            max_bytes=max_bytes,
            gpu=gpu,
        )
        return View(lease, request, lambda: self._scope(Deadline(timeout)))

    def watch(self, space: Namespace) -> Watch:
        """Iterate over the result to follow which positions are stored, across restarts."""
        return Watch(self._connection, space)

    def report(self, report: RequestReport, timeout: float = LOOKUP_SECONDS) -> CacheError | None:
        """Feeds the daemon's metrics and its policy. Returns why it could not."""
        fields = dict(vars(report))
        space = fields.pop("namespace")
        request = pb.ReportRequest(namespace_id=space and space.id, **fields)
        deadline = Deadline(timeout)
        try:
            session = self._opened(space, deadline) if space else self._connection.current(deadline)
            session.call("Report", request, pb.ReportReply, deadline)
        except CacheError as error:
            return detached(error)
        return None

    def _look_up(
        self,
        method: str,
        space: Namespace,
        request: pb.ProbeRequest | pb.AcquireRequest,
        reply_type: type[Reply],
        deadline: Deadline,
    ) -> tuple[Session, Reply]:
        session = self._opened(space, deadline, request.chain)
        try:
            return session, session.call(method, request, reply_type, deadline)
        except CacheError as error:
            if error.code == Code.PERMISSION_DENIED:  # The tenant was bound after the open.
                raise session.namespaces.note_denial(space, error) from None
            raise

    def _opened(
        self, space: Namespace, deadline: Deadline, chain: pb.Chain | None = None
    ) -> Session:
        session = self._connection.current(deadline)
        session.namespaces.open(space, deadline, chain)
        return session

    def _scope(self, deadline: Deadline) -> SessionScope:
        return SessionScope(self._connection.current(deadline), deadline)

    def _add(self, memory: RegionMemory, timeout: float) -> Region:
        """Tells the daemon now if it is there, so that a refusal shows early."""
        region, deadline = Region(self._connection, memory), Deadline(timeout)
        try:
            self._connection.current(deadline).register(memory, deadline)
        except CacheError as error:
            if error.code in _REFUSALS and self._connection.attached():
                raise
        self._connection.remember(memory)
        return region


def _listed(devices: Sequence[str]) -> Sequence[str]:
    if isinstance(devices, str):
        raise TypeError(f"devices is {devices!r}; pass a list with one UUID for each shard")
    return devices
