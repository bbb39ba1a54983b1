"""One attachment to one run of the daemon, and what that run knows of this worker."""

from __future__ import annotations

import contextlib
import functools
import itertools
import mmap
import os
import queue
import select
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvtier._areas import host_areas
from kvtier._arrays import Bytes
from kvtier._channel import Channel, Reply
from kvtier._cuda.driver import Device, find_device
from kvtier._cuda.vmm import GpuPool
from kvtier._deadline import Deadline, clean_up
from kvtier._gpu_staging import GpuStaging
from kvtier._open_namespaces import OpenNamespaces
from kvtier._sockets import ask_for_memory
from kvtier.errors import CacheError, Code
from kvtier.routes import GpuPath, Route
from kvtier.v1 import cache_pb2 as pb
from kvtier.v1 import memory_pb2

if TYPE_CHECKING:
    from kvtier.regions import Region

_HANDSHAKE_SECONDS = 5
_CANCEL_SECONDS = 10
_CANCEL_RETRY_MILLISECONDS = 50


class _Staged(NamedTuple):
    staging: GpuStaging
    reason: str


class Session:
    """Thread-safe. Methods raise CacheError."""

    def __init__(self, runtime_dir: str) -> None:
        self._cache_socket = f"{runtime_dir}/cache.sock"
        self._memory_socket = f"{runtime_dir}/memory.sock"
        self.channel = Channel(self._cache_socket)
        self.transfer_ids = itertools.count(1)
        self._outbox: queue.SimpleQueue[pb.AttachRequest | None] = queue.SimpleQueue()
        self.closed = False
        self.namespaces = OpenNamespaces(self)
        self.host_areas = host_areas(self)
        self._regions: dict[int, _Staged | None] = {}
        self._changing_regions = threading.Lock()
        self._arena: Bytes | None = None
        self._gpu_pools: dict[str, GpuPool] = {}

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
        self.closed = True
        self.channel.close()
        self._outbox.put(None)
        self.host_areas.close()
        for staged in filter(None, self._regions.copy().values()):
            staged.staging.close()
        self.disown()

    def disown(self) -> None:
        """Lets go of the daemon's tiers, whose memory is freed only when the last mapping goes.

        A forked child may call it: it takes no lock, and nothing is sent afterwards.
        """
        self.closed = True
        self._arena, self._gpu_pools = None, {}

    def call(self, method: str, request: Any, reply_type: type[Reply], deadline: Deadline) -> Reply:
        """Sets the request's token."""
        request.worker_token = self.token
        return self.channel.call(method, request, reply_type, deadline)

    def give(self, deadline: Deadline, fd: int) -> int:
        """Hands a descriptor to the daemon, and returns its id there."""
        return self._ask(memory_pb2.MEMORY_ACTION_GIVE_BUFFER, deadline, fd)[0]

    def register(self, region: Region, deadline: Deadline) -> GpuStaging | None:
        """Chooses the region's path at its first use. Returns the staging, if that takes any."""
        if region.id not in self._regions or region.unregistered:
            with self._change_regions(deadline):
                if region.unregistered:
                    raise CacheError(Code.INVALID_ARGUMENT, "the region has been unregistered")
                if region.id not in self._regions:
                    self._regions[region.id] = self._share_or_stage(region, deadline)
        staged = self._regions.get(region.id)
        return staged.staging if staged else None

    def route(self, region: Region) -> Route | None:
        if region.device is None or region.id not in self._regions:
            return None
        staged = self._regions.get(region.id)
        return staged.staging.route(staged.reason) if staged else Route(GpuPath.DIRECT, "")

    def unregister(self, region_id: int, deadline: Deadline) -> None:
        """Sent even if Register seemed to fail, since it may only have timed out.

        The daemon then refuses that Register, should it still arrive.
        """
        with self._change_regions(deadline):
            staged = self._regions.pop(region_id, None)
            if staged and not self._staging_on(staged.staging.device):
                staged.staging.close()
        self.send_unregister(region_id, deadline)

    def send_unregister(self, region_id: int, deadline: Deadline) -> None:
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

    def gpu_pool(self, pool: pb.GpuPool, deadline: Deadline) -> GpuPool:
        pools = self._gpu_pools
        if pool.device not in pools:
            action = memory_pb2.MEMORY_ACTION_GET_GPU_POOL
            _, (fd,) = self._ask(action, deadline, device=pool.device)
            try:
                pools[pool.device] = GpuPool(find_device(pool.device), pool.size_bytes, fd)
            finally:
                os.close(fd)
        return pools[pool.device]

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

    def _share_or_stage(self, region: Region, deadline: Deadline) -> _Staged | None:
        try:
            give = functools.partial(self.give, deadline)
            request = region.register_request(give, self.attached.smallest_direct_piece_bytes)
            self.call("Register", request, pb.RegisterReply, deadline)
            return None
        except CacheError as error:
            if region.device is None or error.code != Code.FAILED_PRECONDITION:
                raise
            reason = error.message
        staging = self._staging_on(region.device)
        return _Staged(staging or GpuStaging(self, region.device, reason, deadline), reason)

    def _staging_on(self, device: Device) -> GpuStaging | None:
        in_use = (staged.staging for staged in self._regions.values() if staged)
        return next((staging for staging in in_use if staging.device is device), None)

    def _ask(
        self, action: Any, deadline: Deadline, fd: int | None = None, device: str = ""
    ) -> tuple[int, list[int]]:
        request = memory_pb2.MemoryRequest(worker_token=self.token, action=action, device=device)
        return ask_for_memory(self._memory_socket, request, deadline, fd)

    @contextlib.contextmanager
    def _change_regions(self, deadline: Deadline) -> Iterator[None]:
        if not self._changing_regions.acquire(timeout=deadline.left):
            raise CacheError(Code.DEADLINE_EXCEEDED, "the daemon did not take a region in time")
        try:
            yield
        finally:
            self._changing_regions.release()
