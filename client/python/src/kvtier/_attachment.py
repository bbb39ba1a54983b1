"""The worker's Attach call to one run of the daemon, and the calls that need its token.

An attachment never moves to a restarted daemon: `_connection` makes a new one instead. This module
knows nothing of namespaces, regions or staging areas. Those build on it, and `_session` joins them.
"""

import contextlib
import itertools
import os
import queue
import select
import weakref
from typing import Any

from kvtier._arrays import Bytes
from kvtier._channel import Channel, Reply
from kvtier._cuda.driver import find_device
from kvtier._cuda.vmm import GpuPool
from kvtier._deadline import Deadline, clean_up
from kvtier._mapping import Mapping
from kvtier._sockets import ask_for_memory
from kvtier.errors import CacheError, Code
from kvtier.v1 import cache_pb2 as pb
from kvtier.v1 import memory_pb2

_HANDSHAKE_SECONDS = 5
_CANCEL_SECONDS = 10
_CANCEL_RETRY_MILLISECONDS = 50


class Attachment:
    """Thread-safe. Methods raise CacheError."""

    def __init__(self, runtime_dir: str) -> None:
        self._cache_socket = f"{runtime_dir}/cache.sock"
        self._memory_socket = f"{runtime_dir}/memory.sock"
        self.channel = Channel(self._cache_socket)
        self.transfer_ids = itertools.count(1)
        self._outbox: queue.SimpleQueue[pb.AttachRequest | None] = queue.SimpleQueue()
        self.closed = False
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
        self.disown()

    def disown(self) -> None:
        """Lets go of the daemon's tiers, whose memory is freed only when the last mapping goes.

        A forked child may call it: it takes no lock, and nothing is sent afterwards.
        """
        self.closed = True
        self._arena, self._gpu_pools = None, {}

    def call(self, method: str, request: Any, reply_type: type[Reply], deadline: Deadline) -> Reply:
        """Makes a unary call, after putting the worker's token into the request."""
        request.worker_token = self.token
        return self.channel.call(method, request, reply_type, deadline)

    def give(self, deadline: Deadline, fd: int) -> int:
        """Hands a descriptor to the daemon, and returns its id there."""
        return self._ask(memory_pb2.MEMORY_ACTION_GIVE_BUFFER, deadline, fd)[0]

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
                mapping = Mapping(fd, os.fstat(fd).st_size, writable=False)
            except OSError as error:
                message = f"cannot map the daemon's RAM tier: {error}"
                raise CacheError(Code.RESOURCE_EXHAUSTED, message) from None
            finally:
                os.close(fd)
            arena = self._arena = mapping.bytes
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

    def _ask(
        self, action: Any, deadline: Deadline, fd: int | None = None, device: str = ""
    ) -> tuple[int, list[int]]:
        request = memory_pb2.MemoryRequest(worker_token=self.token, action=action, device=device)
        return ask_for_memory(self._memory_socket, request, deadline, fd)
