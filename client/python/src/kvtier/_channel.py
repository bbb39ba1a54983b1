"""The client's only contact with gRPC. Callers see messages, deadlines and CacheError."""

import functools
import threading
import urllib.parse
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import grpc
from google.protobuf.message import Message

from kvtier._deadline import Deadline
from kvtier._sockets import check_listening
from kvtier.errors import CacheError, Code, no_result

Reply = TypeVar("Reply", bound=Message)

_SERVICE = "/kvtier.v1.Cache/"
_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_channelz", 0),
    ("grpc.enable_http_proxy", 0),
    # A repeated Load could leave a first attempt running that nobody cancels.
    ("grpc.enable_retries", 0),
    # A shared connection would bring the back-off from a dead daemon along to its successor.
    ("grpc.use_local_subchannel_pool", 1),
)


class Canceller:
    """Lets one thread cancel the calls of another, even those that start later."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: weakref.WeakSet[grpc.RpcContext] = weakref.WeakSet()
        self.cancelled = False

    def cancel(self) -> None:
        with self._lock:
            self.cancelled = True
            for call in self._calls:
                call.cancel()

    def watch(self, call: grpc.RpcContext) -> None:
        with self._lock:
            self._calls.add(call)
            if self.cancelled:
                call.cancel()


class Stream(Generic[Reply]):
    """A call's replies. Leaving its `with` block ends the call."""

    def __init__(self, call: Any, reply_type: type[Reply]) -> None:
        self.call = call
        self._reply_type = reply_type

    def __enter__(self) -> "Stream[Reply]":
        return self

    def __exit__(self, *_: object) -> None:
        self.call.cancel()

    def __iter__(self) -> Iterator[Reply]:
        return self

    def __next__(self) -> Reply:
        try:
            return self._reply_type.FromString(next(self.call))
        except (grpc.RpcError, ValueError) as error:
            raise _translate(error) from None


@functools.cache
def _keep_grpc_running() -> grpc.Channel:
    """Holds a channel that never connects.

    When its last channel closes, gRPC shuts down on another thread, under a lock. A child that is
    forked at that moment inherits the lock, and hangs when it makes a channel.
    """
    return grpc.insecure_channel("unix:///dev/null", _OPTIONS)


class Channel:
    """A connection to cache.sock. Raises at once if nobody listens.

    gRPC may reconnect it to a later run of the daemon, which then refuses the worker's token.
    """

    def __init__(self, path: str) -> None:
        check_listening(path)
        _keep_grpc_running()
        self._channel = grpc.insecure_channel(f"unix://{urllib.parse.quote(path)}", _OPTIONS)

    def close(self) -> None:
        """Cancels every call."""
        self._channel.close()

    def call(
        self, method: str, request: Message, reply_type: type[Reply], deadline: Deadline
    ) -> Reply:
        try:
            invoke: Any = self._channel.unary_unary(_SERVICE + method)
            packet = invoke(request.SerializeToString(), deadline.left)
        except (grpc.RpcError, ValueError) as error:
            raise _translate(error) from None
        if packet is None:  # A call that races with the channel's end can succeed with no reply.
            raise no_result()
        return reply_type.FromString(packet)

    def stream(
        self,
        method: str,
        requests: Message | Iterable[Message],
        reply_type: type[Reply],
        deadline: Deadline | None,
    ) -> Stream[Reply]:
        """An iterable of requests is consumed on a thread of gRPC's, and may block."""
        timeout = deadline.left if deadline else None
        invoke: Any
        try:
            if isinstance(requests, Message):
                invoke = self._channel.unary_stream(_SERVICE + method)
                return Stream(invoke(requests.SerializeToString(), timeout), reply_type)
            invoke = self._channel.stream_stream(_SERVICE + method)
            packets = (request.SerializeToString() for request in requests)
            return Stream(invoke(packets, timeout), reply_type)
        except ValueError as error:
            raise _translate(error) from None


def _translate(error: Any) -> CacheError:
    if isinstance(error, ValueError):  # What gRPC raises for a call on a closed channel.
        return CacheError(Code.UNAVAILABLE, "the connection to the daemon has ended")
    if error.code() == Code.DEADLINE_EXCEEDED:
        return CacheError(Code.DEADLINE_EXCEEDED, "the daemon did not answer in time")
    return CacheError(error.code(), error.details() or error.code().name)
