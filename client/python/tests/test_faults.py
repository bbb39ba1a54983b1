"""Faults that only the Python client can meet, or that need its internals to provoke.

test_fault_scenarios.py has the faults that both clients must handle alike.
"""

import subprocess
import sys
from concurrent import futures

import numpy as np
import pytest
from support import SPEC, chain, noise, segments

import kvtier
from kvtier import Code, _calls, _store, _warnings
from kvtier._deadline import Deadline
from kvtier._session import Session
from kvtier.v1 import cache_pb2 as pb

KEYS = chain(4)
DATA = noise((4, 8192))


def test_threads_get_the_right_bytes_or_a_miss_while_the_daemon_restarts(client, daemon):
    space, restarting = client.open(SPEC), True

    def serve(name):
        data, keys = noise(DATA.shape, seed=name), chain(4, str(name))
        while True:
            last, back = not restarting, np.zeros_like(data)
            client.store(space, keys, segments(data))
            with client.acquire(space, keys, request_id=str(name)) as lease:
                valid = client.restore(lease, segments(back[: lease.length])).valid_length
            assert np.array_equal(back[:valid], data[:valid])
            if last:
                return valid

    with futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(serve, range(4))
        try:
            for _ in range(8):
                daemon.start()
        finally:
            restarting = False
        assert list(results) == [4] * 4


def test_a_register_that_timed_out_leaves_nothing_mapped_after_unregister(client, daemon):
    session, call = client._connection.current(Deadline(20)), Session.call
    held_up = []

    def hold_up_register(self, method, request, *arguments):
        if method != "Register":
            return call(self, method, request, *arguments)
        held_up.append(request)
        raise kvtier.CacheError(Code.DEADLINE_EXCEEDED, "it is still on its way")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Session, "call", hold_up_register)
        region = client.register([kvtier.SharedMemory(4096)])
    assert region.unregister() is None
    with pytest.raises(kvtier.CacheError, match="unregistered"):
        session.call("Register", held_up[0], pb.RegisterReply, Deadline(20))
    assert daemon.command("status")["regions"] == 0


def test_dropped_segments_are_summed_and_warned_of_once(client, monkeypatch, caplog):
    published = _calls.published

    def with_drops(message):
        message.dropped_segments = 2
        return published(message)

    monkeypatch.setattr(_calls, "published", with_drops)
    monkeypatch.setattr(_store, "BATCH_BYTES", DATA[0].size)
    monkeypatch.setattr(_warnings, "_quiet", {})
    assert client.store(client.open(SPEC), KEYS, segments(DATA)).dropped_segments == 8
    assert caplog.text.count("dropped 2 stored segments") == 1


def test_a_process_exits_cleanly_with_a_load_in_flight_on_a_frozen_daemon(daemon):
    script = f"""
import os, signal, kvtier
client = kvtier.Client({str(daemon.runtime_dir)!r})
region = client.register_paged([kvtier.shared_array((1, 8), "u1")])
os.kill({daemon.pid}, signal.SIGSTOP)
load = client.load(client.join((7, 0, 1)), [kvtier.Placement(0, region, [0])], timeout=600)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=30)
    assert (ran.returncode, ran.stderr) == (0, b"")
