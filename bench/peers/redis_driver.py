"""Redis on a Unix socket, with values sent from the buffer and received straight into it.

The protocol is spoken here, because a client library would copy every value once or twice more.
The kernel gathers and scatters a segment's pieces, in one sendmsg or recvmsg.
"""

import socket
import subprocess
import threading
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .cache import CORES, Batches, Cache, Setup, require
from .work import MIB, Buffer, Prefix, Shape

# Freed memory stays mapped, as the other caches' pools do, and a large free run may be split for a
# small value, so that a publish faults no page in.
_JEMALLOC = "dirty_decay_ms:-1,oversize_threshold:0,lg_extent_max_active_fit:64,thp:always"


class _Connection:
    def __init__(self, path: Path) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MIB)
        self._socket.connect(str(path))
        self.send = self._socket.sendall

    def send_from(self, pieces: list[memoryview]) -> None:
        _require_all_moved(self._socket.sendmsg(pieces), pieces)

    def receive_into(self, pieces: list[memoryview]) -> None:
        _require_all_moved(self._socket.recvmsg_into(pieces, 0, socket.MSG_WAITALL)[0], pieces)

    def expect(self, reply: bytes) -> None:
        found = self._socket.recv(len(reply), socket.MSG_WAITALL)
        require(found == reply, f"the reply began with {found[:80]!r}, not {reply[:80]!r}")


def _require_all_moved(moved: int, pieces: list[memoryview]) -> None:
    """A blocking call moves less only if the connection ends or a signal interrupts it."""
    require(moved == len(pieces) * pieces[0].nbytes, f"a value ended after {moved} bytes")


def _command(*words: str, more: int = 0) -> bytes:
    """`more` words are for the caller to send."""
    framed = "".join(f"${len(word)}\r\n{word}\r\n" for word in words)
    return f"*{len(words) + more}\r\n{framed}".encode()


class _Request(NamedTuple):
    prefix: Prefix
    keys: list[str]
    pieces: list[list[memoryview]]
    value_header: bytes


class Redis(Cache[_Request]):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        self._path = setup.directory / "redis.sock"
        self.start_server(
            *("redis-server", "--port", "0", "--unixsocket", self._path),
            *("--save", "", "--appendonly", "no", "--maxmemory", str(setup.ram_bytes)),
            *("--disable-thp", "no", "--io-threads-do-reads", "yes"),
            *("--io-threads", str(max(1, CORES // 2))),  # They spin, so each needs a core.
            # Debian's build reads the first name, and one with Redis's own jemalloc the second.
            env={"MALLOC_CONF": _JEMALLOC, "JE_MALLOC_CONF": _JEMALLOC},
        )
        self.wait_until("it listened", self._listens, interval=0.05)
        self._of_thread = threading.local()
        self._batches = Batches(CORES, 4 * MIB)

    def version(self) -> str:
        banner = subprocess.check_output(["redis-server", "--version"], text=True)
        return banner.partition("v=")[2].split()[0]

    def use_shape(self, shape: Shape) -> None:
        # What values of another size have freed would be kept, yet not reused.
        self._connection().send(_command("MEMORY", "PURGE"))
        self._connection().expect(b"+OK\r\n")

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        memory, size = self.buffer.bytes.data, prefix.shape.piece_bytes
        rows = self.buffer.offsets(prefix).tolist()
        pieces = [[memory[at : at + size] for at in row] for row in rows]
        value_header = f"${prefix.shape.segment_bytes}\r\n".encode()
        return _Request(prefix, prefix.names(), pieces, value_header)

    def publish(self, request: _Request) -> None:
        self._batches.run(request.prefix, self.workers, partial(self._set, request))

    def restore(self, request: _Request) -> None:
        self._batches.run(request.prefix, self.workers, partial(self._get, request))

    def discard(self, request: _Request) -> None:
        connection = self._connection()
        connection.send(_command("DEL", *request.keys))  # FLUSHALL would unmap the memory.
        connection.expect(f":{len(request.keys)}\r\n".encode())

    def _set(self, request: _Request, batch: slice) -> None:
        connection, keys = self._connection(), request.keys[batch]
        for key, pieces in zip(keys, request.pieces[batch], strict=True):
            connection.send(_command("SET", key, more=1) + request.value_header)
            connection.send_from(pieces)
            connection.send(b"\r\n")
        connection.expect(b"+OK\r\n" * len(keys))

    def _get(self, request: _Request, batch: slice) -> None:
        connection = self._connection()
        connection.send(b"".join(_command("GET", key) for key in request.keys[batch]))
        for pieces in request.pieces[batch]:
            connection.expect(request.value_header)
            connection.receive_into(pieces)
            connection.expect(b"\r\n")

    def _listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._path)) == 0

    def _connection(self) -> _Connection:
        if not hasattr(self._of_thread, "connection"):
            self._of_thread.connection = _Connection(self._path)
        connection: _Connection = self._of_thread.connection
        return connection
