"""One attachment to one run of the daemon, and what that run knows of this worker."""

from __future__ import annotations

import contextlib
import itertools
import mmap
import os
import queue
import select
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from kvtier._arrays import Bytes
from kvtier._channel import Channel, Reply
from kvtier._cuda.memory import GpuPool
from kvtier._deadline import Deadline, clean_up
from kvtier._sockets import ask_for_memory
from kvtier.errors import CacheError, Code
from kvtier.namespace import Namespace
from kvtier.v1 import cache_pb2 as pb
from kvtier.v1 import memory_pb2

if TYPE_CHECKING:
    from kvtier.regions import Region

_HANDSHAKE_SECONDS = 5
_CANCEL_SECONDS = 10
_CANCEL_RETRY_MILLISECONDS = 50


class Session:
    """Thread-safe. Methods raise CacheError."""

    def __init__(self, runtime_dir: str) -> None:
        self._cache_socket = f"{runtime_dir}/cache.sock"
        self._memory_socket = f"{runtime_dir}/memory.sock"
        self.channel = Channel(self._cache_socket)
        self.transfer_ids = itertools.count(1)
        self._outbox: queue.SimpleQueue[pb.AttachRequest | None] = queue.SimpleQueue()
        self._generations: dict[bytes, int] = {}
        self._regions: set[int] = set()
        self._changing_regions = threading.Lock()
        self._arena: Bytes | None = None
        self._gpu_pool: GpuPool | None = None

    def attach(self, worker_name: str) -> None:
        """Waits for the daemon's answer, or for `close`."""
        self._outbox.put(pb.AttachRequest(worker_name=worker_name))
        requests: Any = iter(self._outbox.get, None)
        self._attachment = self.channel.stream("Attach", requests, pb.AttachReply, None)
        reply = next(self._attachment, None)
        if reply is None:
            raise CacheError(Code.UNAVAILABLE, "the daemon is stopping")
        self.attached = reply
        self.token = reply.worker_token
        action = memory_pb2.MEMORY_ACTION_GET_EXIT_SIGNAL
        _, (self._exit_signal,) = self._ask(action, Deadline(_HANDSHAKE_SECONDS))
        weakref.finalize(self, os.close, self._exit_signal).atexit = False

    def await_end(self) -> None:
        with contextlib.suppress(CacheError):
            for _ in self._attachment:
                pass

    def close(self) -> None:
        self.channel.close()
        self._outbox.put(None)
        self.unmap_tiers()

    def unmap_tiers(self) -> None:
        """A dead daemon's memory is freed only when the last mapping goes."""
        self._arena = self._gpu_pool = None

    def call(self, method: str, request: Any, reply_type: type[Reply], deadline: Deadline) -> Reply:
        """Sets the request's token."""
        request.worker_token = self.token
        return self.channel.call(method, request, reply_type, deadline)

    def open(self, space: Namespace, deadline: Deadline, chain: pb.Chain | None = None) -> None:
        """Tells the daemon at the first use in this session, as does `register`.

        It stamps `chain` with the generation, so that its call cannot outlive an invalidation.
        """
        if self._generations.get(space.id, -1) != space.generation:
            reply = self.call(
                "OpenNamespace", space.open_request(), pb.OpenNamespaceReply, deadline
            )
            self._generations[space.id] = space.generation = reply.generation
        if chain is not None and space.generation is not None:
            chain.generation = space.generation

    def register(self, region: Region, deadline: Deadline) -> None:
        def give(fd: int) -> int:
            return self._ask(memory_pb2.MEMORY_ACTION_GIVE_BUFFER, deadline, fd)[0]

        if region.id in self._regions and not region.unregistered:
            return
        with self._change_regions(deadline):
            if region.unregistered:
                raise CacheError(Code.INVALID_ARGUMENT, "the region has been unregistered")
            if region.id not in self._regions:
                self.call("Register", region.register_request(give), pb.RegisterReply, deadline)
                self._regions.add(region.id)

    def unregister(self, region_id: int, deadline: Deadline) -> None:
        """Sent even if Register seemed to fail, since it may only have timed out."""
        with self._change_regions(deadline):
            self._regions.discard(region_id)
        try:
            request = pb.UnregisterRequest(region=region_id)
            self.call("Unregister", request, pb.UnregisterReply, deadline)
        except CacheError as error:
            if error.code != Code.NOT_FOUND:
                raise

    def release(self, lease_id: int) -> bool:
        return self.call(
            "Release", pb.ReleaseRequest(lease=lease_id), pb.ReleaseReply, clean_up()
        ).held

    def arena(self, deadline: Deadline) -> Bytes:
        arena = self._arena
        if arena is None:
            _, (fd,) = self._ask(memory_pb2.MEMORY_ACTION_GET_ARENA, deadline)
            try:
                mapping = mmap.mmap(fd, 0, mmap.MAP_SHARED, mmap.PROT_READ)
            except OSError as error:
                message = f"cannot map the daemon's RAM tier: {error}"
                raise CacheError(Code.RESOURCE_EXHAUSTED, message) from None
            finally:
                os.close(fd)
            arena = self._arena = np.frombuffer(mapping, np.uint8)
        return arena

    def gpu_pool(self) -> GpuPool:
        if not self.attached.HasField("gpu_pool"):
            message = "the daemon runs without --share-gpu-pool; use load"
            raise CacheError(Code.PERMISSION_DENIED, message)
        pool = self._gpu_pool = self._gpu_pool or GpuPool(self.attached.gpu_pool)
        return pool

    def cancel_transfer(self, transfer_id: int) -> None:
        """Returns once the transfer can no longer touch this worker's memory.

        A broken connection proves nothing: the daemon may still be there, and copying.
        """
        request = pb.CancelRequest(
            worker_token=self.token, transfer_id=transfer_id, boot_id=self.attached.boot_id
        )
        exited = select.poll()
        exited.register(self._exit_signal, select.POLLIN)
        while True:
            with (
                contextlib.suppress(CacheError),
                contextlib.closing(Channel(self._cache_socket)) as channel,
            ):
                channel.call("Cancel", request, pb.CancelReply, Deadline(_CANCEL_SECONDS))
                return
            if exited.poll(_CANCEL_RETRY_MILLISECONDS):
                return

    def _ask(self, action: Any, deadline: Deadline, fd: int | None = None) -> tuple[int, list[int]]:
        request = memory_pb2.MemoryRequest(worker_token=self.token, action=action)
        return ask_for_memory(self._memory_socket, request, deadline, fd)

    @contextlib.contextmanager
    def _change_regions(self, deadline: Deadline) -> Iterator[None]:
        if not self._changing_regions.acquire(timeout=deadline.left):
            raise CacheError(Code.DEADLINE_EXCEEDED, "the daemon did not take a region in time")
        try:
            yield
        finally:
            self._changing_regions.release()
