"""Engines fork. Each case runs in a process of its own, which the test can kill."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
from support import eventually

PARENT = """
import os, sys, time, kvtier
spec = kvtier.NamespaceSpec(model="m", tokens_per_segment=1)
client = kvtier.Client(sys.argv[1])
space = client.open(spec)
client.store(space, [b"k"], [kvtier.Segment(0, b"payload")])
lease = client.acquire(space, [b"k"])
region = client.register([kvtier.SharedMemory(4096)])
assert client.restore(lease, [kvtier.Segment(0, bytearray(7))]).complete
"""


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--arena-view", "on")


@pytest.fixture
def run(daemon):
    started = []

    def run(script):
        command = [sys.executable, "-u", "-c", PARENT + script, daemon.runtime_dir]
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        started.append(process)
        return process

    yield run
    for process in started:
        with process, contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("grpc_handles_fork", ["0", "1"])
def test_a_child_does_not_keep_its_dead_parent_attached(
    run, daemon, monkeypatch, grpc_handles_fork
):
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", grpc_handles_fork)
    parent = run("""
if os.fork() == 0:
    print("kvtier-arena" in open("/proc/self/maps").read())
time.sleep(60)
""")
    assert parent.stdout.readline() == "False\n"
    assert daemon.command("status")["leases"] == 1
    parent.kill()
    eventually(lambda: not any(map(daemon.command("status").get, ["workers", "leases", "regions"])))


def test_the_parents_client_misses_in_a_child_whose_exit_leaves_the_parent_working(run):
    parent = run("""
if os.fork() == 0:
    print(client.acquire(space, [b"k"]).error)
    lease.release(), region.unregister(), client.close()
    del space
    kvtier.Client(sys.argv[1]).check_daemon()
    sys.exit(0)
status, lease = os.wait()[1], client.acquire(space, [b"k"])
print(status, client.restore(lease, [kvtier.Segment(0, bytearray(7))]).complete)
""")
    inherited, after = parent.communicate(timeout=30)[0].splitlines()
    assert "create it after fork" in inherited
    assert after == "0 True"


def test_a_child_leaves_the_programs_own_sockets_as_they_are(run):
    parent = run("""
import socket
ours, theirs = socket.socketpair()
socket.setdefaulttimeout(5)
if os.fork() == 0:
    os.write(theirs.fileno(), b"hello")
    os._exit(0)
os.wait()
print(os.get_blocking(ours.fileno()), ours.recv(5).decode())
""")
    assert parent.communicate(timeout=30)[0] == "True hello\n"


@pytest.mark.parametrize("parent_does", ["pass", "client.close()"])
def test_a_client_made_in_a_child_works(run, parent_does):
    parent = run(f"""
{parent_does}
if os.fork() == 0:
    own, back = kvtier.Client(sys.argv[1]), bytearray(7)
    hit = own.acquire(own.open(spec), [b"k"])
    print(own.restore(hit, [kvtier.Segment(0, back)]).error, back.decode())
    sys.exit(0)
print(os.wait()[1])
""")
    assert parent.communicate(timeout=30)[0] == "None payload\n0\n"


def test_closing_the_last_client_starts_no_shutdown_of_grpc_that_a_fork_could_interrupt(run):
    parent = run("""
import contextlib, pathlib
def grpc_runs():
    for thread in pathlib.Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # The thread has ended.
            if (thread / "comm").read_text().startswith("grpc"):
                return True
    return False
print(grpc_runs())
client.close()
time.sleep(0.5)
print(grpc_runs())
""")
    assert parent.communicate(timeout=30)[0] == "True\nTrue\n"
