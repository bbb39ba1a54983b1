"""Runs a daemon and a worker as two containers would, on the stand-in for the CUDA driver.

Each has a user of its own, its own PID, IPC and mount namespaces, and its own /dev/shm. They meet
in the runtime directory, and on the stand-in's GPU. This process stays root, and crashes or
questions the daemon when the worker asks it to, over the worker's standard input.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from kvtier.testing import Daemon

DRIVER = "libcuda.so.1"
_GROUP = 61000  # These ids need no accounts.
_DAEMON_USER = 61001
_WORKER_USER = 61002
# Python, the checkout and the model may lie in root's home. This lets the worker read, not write.
_MAY_READ = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")


def driver_dir(bin_dir: Path) -> Path:
    return bin_dir.resolve().parent / "test-device"


def obstacle() -> str | None:
    """Why processes cannot be kept apart here, if they cannot."""
    if os.geteuid() != 0:
        return "it needs root, to change users and to make namespaces"
    if not shutil.which("unshare") or not shutil.which("setpriv"):
        return "it needs unshare and setpriv, from util-linux"
    trial = [*_isolated(_WORKER_USER, *_MAY_READ), "true"]
    ran = subprocess.run(trial, capture_output=True, text=True)
    return f"this machine refuses it: {ran.stderr.strip()}" if ran.returncode else None


def supervise(bin_dir: Path, flags: Sequence[str], worker: Sequence[str]) -> int:
    """Runs the command `worker`, which makes a RemoteDaemon, and returns its exit status."""
    with tempfile.TemporaryDirectory(prefix="kvtier-stand-in-") as name:
        public = Path(name)
        _install(bin_dir, public)
        machine = {"TEST_DEVICE_DIR": str(public / "gpu"), "CUDA_VISIBLE_DEVICES": "0"}
        daemon_env = {**machine, "TEST_DEVICE_NAME": "daemon", "LD_LIBRARY_PATH": name}
        worker_env = {**os.environ, **machine, "TEST_DEVICE_NAME": "worker"}
        worker_env |= {"HF_HUB_OFFLINE": "1", "TMPDIR": "/dev/shm", "USER": "worker"}
        command = [*_isolated(_WORKER_USER, *_MAY_READ), *worker]
        ours, theirs = socket.socketpair()
        with (
            _IsolatedDaemon(public / "bin", *flags, env=daemon_env) as daemon,
            subprocess.Popen(command, stdin=theirs.fileno(), env=worker_env) as process,
            ours,
        ):
            theirs.close()
            _serve(ours, daemon, process.pid)
    return process.returncode


class RemoteDaemon:
    """The worker's handle on the supervisor's daemon, with the methods of a Daemon."""

    def __init__(self) -> None:
        self._link = socket.socket(fileno=os.dup(0)).makefile("rw", encoding="utf-8")
        self.runtime_dir = Path(self._ask("hello"))

    def __enter__(self) -> "RemoteDaemon":
        return self

    def __exit__(self, *_: object) -> None:
        self._link.close()

    def kill(self) -> None:
        self._ask("kill")

    def start(self) -> None:
        self._ask("start")

    def command(self, name: str) -> Any:
        return self._ask(name)

    def _ask(self, order: str) -> Any:
        print(order, file=self._link, flush=True)
        return json.loads(self._link.readline())


class _IsolatedDaemon(Daemon):
    """Its `pid` is that of unshare, whose child the daemon is."""

    def start(self, *flags: str) -> None:
        os.chown(self.directory, _DAEMON_USER, _GROUP)
        self.directory.chmod(0o710)
        super().start(*flags)

    def kill(self) -> None:
        if self._process and self._process.poll() is None:
            for child in _children(self.pid):
                os.kill(child, signal.SIGKILL)
                self._process.wait()  # Or the next daemon could find this one's lock.
        super().kill()


def _isolated(user: int, *privileges: str) -> list[str]:
    """The start of a command line."""
    return [
        *("unshare", "--pid", "--ipc", "--mount", "--mount-proc", "--kill-child"),
        *("sh", "-c", 'mount -t tmpfs shm /dev/shm && exec "$@"', "sh"),
        *("setpriv", f"--reuid={user}", f"--regid={_GROUP}", "--clear-groups", "--pdeathsig=keep"),
        *privileges,
    ]


def _install(bin_dir: Path, public: Path) -> None:
    """Copies what the daemon's user must read, and makes a `bin` whose kvtierd is isolated."""
    public.chmod(0o755)
    for directory in ("bin", "gpu"):
        (public / directory).mkdir()
    (public / "gpu").chmod(0o777)
    for source in (bin_dir / "kvtierd", driver_dir(bin_dir) / DRIVER):
        Path(shutil.copy(source, public)).chmod(0o755)
    (public / "bin/kvtier").symlink_to(bin_dir.resolve() / "kvtier")
    command = shlex.join([*_isolated(_DAEMON_USER), str(public / "kvtierd")])
    (public / "bin/kvtierd").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (public / "bin/kvtierd").chmod(0o755)


def _serve(link: socket.socket, daemon: Daemon, worker_pid: int) -> None:
    def hello() -> str:
        print(f"\nThe GPU is the stand-in driver.\ndaemon: {_describe(daemon.pid)}")
        print(f"worker: {_describe(worker_pid)}")
        sys.stdout.flush()
        return str(daemon.runtime_dir)

    orders: dict[str, Callable[[], object]] = {
        "hello": hello,
        "kill": daemon.kill,
        "start": daemon.start,
        "flush": lambda: daemon.command("flush"),
        "status": lambda: daemon.command("status"),
    }
    with link.makefile(encoding="utf-8") as lines:
        for line in lines:
            link.sendall(json.dumps(orders[line.strip()]()).encode() + b"\n")


def _children(pid: int) -> list[int]:
    listed = Path(f"/proc/{pid}/task/{pid}/children").read_text()
    return [int(word) for word in listed.split()]


def _describe(unshare_pid: int) -> str:
    """As the kernel reports it."""
    (pid,) = _children(unshare_pid)
    process = Path(f"/proc/{pid}")
    user = (process / "status").read_text().split("Uid:")[1].split()[0]
    namespaces = [os.readlink(process / "ns" / kind) for kind in ("pid", "ipc", "mnt")]
    shm = (process / "root/dev/shm").stat().st_dev
    return " ".join([f"user:[{user}]", *namespaces, f"/dev/shm:[{shm}]"])
