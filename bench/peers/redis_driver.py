"""Redis on a Unix socket, with values sent from the buffer and received straight into it.

The protocol is spoken here, because a client library would copy every value once or twice more.
"""

import socket
import subprocess
import threading
from pathlib import Path

from .cache import CORES, Batches, Cache, Setup, require
from .work import MIB, Buffer, Prefix

# Freed memory stays mapped, as the other caches' pools do, and a large free run may be split for a
# small value, so that a publish faults no page in.
_JEMALLOC = "dirty_decay_ms:-1,oversize_threshold:0,lg_extent_max_active_fit:64,thp:always"


class _Connection:
    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        self._socket.connect(str(path))
        self.send = self._socket.sendall

    def receive_into(self, target: memoryview) -> None:
        while target:
            received = self._socket.recv_into(target, 0, socket.MSG_WAITALL)
            require(received > 0, "the server closed the connection")
            target = target[received:]

    def expect(self, reply: bytes) -> None:
        found = self._socket.recv(len(reply), socket.MSG_WAITALL)
        require(found == reply, f"the reply began with {found[:80]!r}, not {reply[:80]!r}")


def _request(*words: str, more: int = 0) -> bytes:
    """`more` words are for the caller to send."""
    framed = "".join(f"${len(word)}\r\n{word}\r\n" for word in words)
    return f"*{len(words) + more}\r\n{framed}".encode()


class Redis(Cache):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        self._path = setup.directory / "redis.sock"
        self.start_server(
            *("redis-server", "--port", "0", "--unixsocket", self._path),
            *("--save", "", "--appendonly", "no", "--maxmemory", str(setup.ram_bytes)),
            *("--disable-thp", "no", "--io-threads-do-reads", "yes"),
            *("--io-threads", str(max(1, CORES // 2))),  # They spin, so each needs a core.
            env={"MALLOC_CONF": _JEMALLOC},
        )
        self.wait_until("it listened", self._listens, interval=0.05)
        self._segment_bytes = 0
        self._of_thread = threading.local()
        self._batches = Batches(CORES, 4 * MIB)

    def version(self) -> str:
        banner = subprocess.check_output(["redis-server", "--version"], text=True)
        return banner.partition("v=")[2].split()[0]

    def prepare(self, prefix: Prefix) -> None:
        if prefix.segment_bytes != self._segment_bytes:
            # What values of the other size have freed would be kept, yet not reused.
            self._connection().send(_request("MEMORY", "PURGE"))
            self._connection().expect(b"+OK\r\n")
            self._segment_bytes = prefix.segment_bytes
        blocks = self.buffer.bytes.reshape(len(prefix), -1)
        self._prefix = prefix
        self._keys = prefix.names()
        self._blocks = [blocks[block].data for block in prefix.blocks]
        self._value_header = f"${prefix.segment_bytes}\r\n".encode()

    def publish(self) -> None:
        self._batches.run(self._prefix, self._set)

    def restore(self) -> None:
        self._batches.run(self._prefix, self._get)

    def discard(self) -> None:
        connection = self._connection()
        connection.send(_request("DEL", *self._keys))  # FLUSHALL would unmap the memory.
        connection.expect(f":{len(self._keys)}\r\n".encode())

    def _set(self, batch: slice) -> None:
        connection = self._connection()
        for key, block in zip(self._keys[batch], self._blocks[batch], strict=True):
            connection.send(_request("SET", key, more=1) + self._value_header)
            connection.send(block)
            connection.send(b"\r\n")
        connection.expect(b"+OK\r\n" * len(self._keys[batch]))

    def _get(self, batch: slice) -> None:
        connection = self._connection()
        connection.send(b"".join(_request("GET", key) for key in self._keys[batch]))
        for block in self._blocks[batch]:
            connection.expect(self._value_header)
            connection.receive_into(block)
            connection.expect(b"\r\n")

    def _listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._path)) == 0

    def _connection(self) -> _Connection:
        if not hasattr(self._of_thread, "connection"):
            self._of_thread.connection = _Connection(self._path)
        connection: _Connection = self._of_thread.connection
        return connection
