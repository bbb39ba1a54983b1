"""The runtime directory's sockets, outside gRPC."""

import array
import contextlib
import errno
import os
import socket

from kvtier._deadline import Deadline
from kvtier.errors import CacheError, Code
from kvtier.v1 import memory_pb2

_CODES = {code.value[0]: code for code in Code}

# As the daemons bound them, which differs from our paths across a symlink or a container.
_daemon_addresses: set[str] = set()


def find_daemon() -> str:
    """The directory of this user's own daemon if that is running, else the system daemon's."""
    own, system = _usual_dirs()
    if _is_trusted(own) and not _is_absent(own):
        return own
    if not _is_absent(system):
        return system
    raise _not_running(own if own == system else f"{own} or {system}")


def check_listening(path: str) -> None:
    """Says why a daemon cannot be reached, which gRPC's errors do not."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
            probe.setblocking(False)
            probe.connect(path)
            _daemon_addresses.add(probe.getpeername())
    except OSError as error:
        raise _explain(error, path) from None


def ask_for_memory(
    path: str, request: memory_pb2.MemoryRequest, deadline: Deadline, give: int | None = None
) -> tuple[int, list[int]]:
    """One exchange on memory.sock. Returns the reply's id and descriptors that the caller owns."""
    fds = array.array("i")
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
            peer.settimeout(max(deadline.left, 0.001))
            peer.connect(path)
            if give is None:
                peer.send(request.SerializeToString(), socket.MSG_NOSIGNAL)
            else:
                socket.send_fds(peer, [request.SerializeToString()], [give])
            # socket.recv_fds ignores its flags, and the descriptor must not survive an exec.
            room = socket.CMSG_LEN(fds.itemsize)
            packet, control, flags, _ = peer.recvmsg(4096, room, socket.MSG_CMSG_CLOEXEC)
    except OSError as error:
        raise _explain(error, path) from None
    if not packet:
        raise CacheError(Code.UNAVAILABLE, "memory.sock was closed without a message")
    if flags & socket.MSG_CTRUNC:
        raise CacheError(Code.RESOURCE_EXHAUSTED, "too many files are open; raise ulimit -n")
    reply = memory_pb2.MemoryReply.FromString(packet)
    if reply.code:
        raise CacheError(_CODES.get(reply.code, Code.UNKNOWN), reply.message)
    for _, _, data in control:
        fds.frombytes(data)
    return reply.descriptor_id, list(fds)


def drop_inherited_sockets() -> None:
    """In a forked child, which would otherwise keep its parent attached after the parent's death.

    gRPC does not tell its descriptors, so they are recognised by their peer. They are replaced and
    not closed, because gRPC still takes their numbers for its own.
    """
    if not _daemon_addresses:
        return
    with socket.socket(socket.AF_UNIX) as unconnected:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # Not a connected socket.
                if _peer_of(fd) in _daemon_addresses:
                    os.dup2(unconnected.fileno(), fd, inheritable=False)


def _peer_of(fd: int) -> object:
    # Declared non-blocking, or a default timeout would make Python change the descriptor's mode.
    borrowed = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, fd)
    try:
        return borrowed.getpeername()
    finally:
        borrowed.detach()


def _usual_dirs() -> tuple[str, str]:
    """This user's own daemon's, and the system daemon's."""
    system = os.environ.get("KVTIER_SYSTEM_RUNTIME_DIR") or "/run/kvtier"
    if directory := os.environ.get("XDG_RUNTIME_DIR"):
        return f"{directory}/kvtier", system
    return system if os.geteuid() == 0 else f"/tmp/kvtier-{os.geteuid()}", system


def _is_trusted(directory: str) -> bool:
    """Anyone can make a directory in /tmp, and so pose as another user's daemon."""
    try:
        owner = os.stat(directory).st_uid
    except OSError:
        return False
    return owner == 0 or os.geteuid() in (0, owner)


def _is_absent(directory: str) -> bool:
    """A daemon that is busy, or closed to this user, is not absent."""
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
            probe.setblocking(False)
            probe.connect(f"{directory}/cache.sock")
    except OSError as error:
        # A path that is too long for a socket has no errno.
        return error.errno in (errno.ENOENT, errno.ECONNREFUSED, None)
    return False


def _not_running(where: str) -> CacheError:
    return CacheError(
        Code.UNAVAILABLE,
        f"no daemon is running at {where}; start kvtierd, as a service with "
        "sudo systemctl start kvtier, or name its --runtime-dir",
    )


def _explain(error: OSError, path: str) -> CacheError:
    if isinstance(error, FileNotFoundError | ConnectionRefusedError):
        return _not_running(path)
    if isinstance(error, PermissionError):
        message = (
            f"permission denied for {path}; join the daemon's group "
            "(for the service: sudo usermod -aG kvtier $USER) and log in again"
        )
        return CacheError(Code.PERMISSION_DENIED, message)
    if isinstance(error, TimeoutError):
        return CacheError(Code.DEADLINE_EXCEEDED, f"no answer on {path} in time")
    return CacheError(Code.UNAVAILABLE, f"cannot use {path}: {error}")
