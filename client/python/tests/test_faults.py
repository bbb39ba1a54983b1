"""An absent, frozen or restarted daemon."""

import subprocess
import sys
import time
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from support import SPEC, chain, eventually, noise, placements, segments

import kvtier
from kvtier import Code, Outcome, _calls, _store, _warnings
from kvtier._deadline import Deadline
from kvtier._session import Session
from kvtier.v1 import cache_pb2 as pb

KEYS = chain(4)
DATA = noise((4, 8192))
TIMEOUT = 0.2
SLACK = 1.5  # For a busy machine. It is still less than any default timeout.


class Worker:
    def __init__(self, client):
        self.client = client
        self.space = client.open(SPEC)
        self.pages = kvtier.shared_array(DATA.shape, np.uint8)
        self.places = placements(client.register_paged([self.pages]), range(4))

    def publish(self, keys=KEYS, **options):
        self.pages[:] = DATA
        return self.client.publish(self.space, keys, self.places, **options)

    def load(self, lease=None, **options):
        self.pages[:] = 0
        lease = lease or self.client.acquire(self.space, KEYS)
        return self.client.load(lease, self.places, **options)


@pytest.fixture
def worker(client):
    worker = Worker(client)
    assert worker.publish().result().count(Outcome.STORED) == 4
    return worker


def assert_every_call_fails_in_time(worker, lease, timeout):
    client, space, rows = worker.client, worker.space, segments(np.zeros_like(DATA))
    fresh = chain(4, "fresh")
    calls = {
        "probe": lambda: client.probe(space, KEYS, timeout=timeout).error,
        "acquire": lambda: client.acquire(space, KEYS, request_id="r", timeout=timeout).error,
        "load": lambda: worker.load(lease, timeout=timeout).result().error,
        "publish": lambda: worker.publish(fresh, timeout=timeout).result().error,
        "restore": lambda: client.restore(lease, rows, timeout=timeout).error,
        "store": lambda: client.store(space, fresh, rows, timeout=timeout).error,
        "read": lambda: client.restore(lease, rows, timeout=timeout, inline=True).error,
        "write": lambda: client.store(space, fresh, rows, timeout=timeout, inline=True).error,
        "view": lambda: client.view(lease, timeout=timeout).result.error,
        "report": lambda: client.report(kvtier.RequestReport(), timeout),
    }
    for name, call in calls.items():
        started = time.monotonic()
        assert isinstance(call(), kvtier.CacheError), name
        assert time.monotonic() - started < TIMEOUT + SLACK, name


def test_without_a_daemon_calls_miss_at_once_and_hit_when_it_comes(daemon):
    daemon.kill()
    with kvtier.Client(daemon.runtime_dir) as client:
        worker = Worker(client)
        assert "start kvtierd" in str(client.check_daemon())
        miss = client.acquire(worker.space, KEYS, have=1)
        assert (miss.length, miss.is_hit, miss.error.code) == (1, False, Code.UNAVAILABLE)
        assert_every_call_fails_in_time(worker, client.join((7, 0, 4)), timeout=60)
        daemon.start()
        assert worker.publish().result().count(Outcome.STORED) == 4


def test_with_a_frozen_daemon_calls_end_by_their_deadline_and_work_after_it_wakes(worker, daemon):
    lease = worker.client.acquire(worker.space, KEYS)
    daemon.freeze()
    assert_every_call_fails_in_time(worker, lease, TIMEOUT)
    daemon.thaw()
    back = np.zeros_like(DATA)
    assert worker.client.restore(lease, segments(back)).complete
    assert np.array_equal(back, DATA)


def test_a_daemon_that_is_frozen_from_the_start_delays_only_the_first_calls(daemon):
    daemon.freeze()
    with kvtier.Client(daemon.runtime_dir) as client:
        worker = Worker(client)
        assert_every_call_fails_in_time(worker, client.join((7, 0, 4)), timeout=60)
        daemon.thaw()
        eventually(lambda: client.check_daemon() is None)
        assert worker.publish().result().error is None


@pytest.mark.parametrize("ending", ["thaw", "kill"])
@pytest.mark.parametrize("cause", ["timeout", "cancel", "close"])
def test_blocks_are_free_only_once_a_frozen_daemon_wakes_or_dies(worker, daemon, cause, ending):
    lease = worker.client.acquire(worker.space, KEYS)
    daemon.freeze()
    load = worker.load(lease, timeout=TIMEOUT if cause == "timeout" else 60)
    time.sleep(TIMEOUT)  # Lets the request reach the socket.
    {"timeout": load.result, "cancel": load.cancel, "close": worker.client.close}[cause]()
    result = load.result(SLACK)
    assert result.valid_length == 0 and result.error
    with pytest.raises(futures.TimeoutError):
        load.blocks_free.result(TIMEOUT)
    getattr(daemon, ending)()
    load.blocks_free.result(20)
    worker.pages[:] = 0
    if ending == "thaw":
        eventually(lambda: daemon.command("status")["loads"] == 0)
    assert not worker.pages.any()


@pytest.mark.parametrize("cause", ["timeout", "with"])
def test_a_source_that_was_given_up_is_never_stored(worker, daemon, cause):
    fresh = chain(4, "fresh")
    daemon.freeze()
    with worker.publish(fresh, timeout=TIMEOUT if cause == "timeout" else 60) as publish:
        time.sleep(2 * TIMEOUT)
        if cause == "timeout":
            publish.result()
    worker.pages[:] = 0
    daemon.thaw()
    assert publish.result().outcomes == (Outcome.ABANDONED,) * 4
    eventually(lambda: daemon.command("status")["holds"] == 0)
    assert worker.client.probe(worker.space, fresh).length == 0


def test_a_restore_that_timed_out_leaves_its_targets_and_later_restores_alone(start_daemon):
    daemon = start_daemon("--arena-view", "off")
    with kvtier.Client(daemon.runtime_dir) as client:
        space, other, back = client.open(SPEC), noise(DATA.shape, seed=1), np.zeros_like(DATA)
        client.store(space, KEYS, segments(DATA))
        client.store(space, chain(4, "other"), segments(other))
        lease, later = client.acquire(space, KEYS), client.acquire(space, chain(4, "other"))
        daemon.freeze()
        assert client.restore(lease, segments(back), timeout=TIMEOUT).valid_length == 0
        daemon.thaw()
        second = np.zeros_like(DATA)
        assert client.restore(later, segments(second)).complete
    assert np.array_equal(second, other) and not back.any()


def test_after_a_restart_the_client_registers_again_and_lets_go_of_the_old_arena(worker, daemon):
    def arenas():
        return Path("/proc/self/maps").read_text().count("kvtier-arena")

    daemon.start("--arena-view", "on", "--policy", "lru", "--ram", "64MiB", "--ssd", "256MiB")
    eventually(lambda: worker.publish().result().error is None)
    old, before = worker.client.acquire(worker.space, KEYS), arenas()
    worker.client.restore(old, segments(np.zeros_like(DATA)))
    assert arenas() == before + 1
    daemon.command("flush")
    daemon.start()
    eventually(lambda: daemon.command("status")["regions"] == 1)
    assert arenas() == before
    stale = worker.load(old)
    assert stale.result().valid_length == 0 and stale.blocks_free.done()
    assert worker.load().result().valid_length == 4
    assert np.array_equal(worker.pages, DATA)


@pytest.mark.parametrize("restart", [False, True])
def test_an_invalidated_namespace_stays_refused_beside_one_opened_anew(worker, daemon, restart):
    client, rows = worker.client, segments(DATA)
    daemon.command("invalidate", SPEC.model, "--yes")
    if restart:
        daemon.start()
        eventually(lambda: client.check_daemon() is None and daemon.command("status")["regions"])
    assert client.probe(worker.space, KEYS).error.code == Code.FAILED_PRECONDITION
    renewed = client.open(SPEC)
    assert worker.publish().result().error.code == Code.FAILED_PRECONDITION
    assert (
        client.store(worker.space, KEYS, rows, inline=True).error.code == Code.FAILED_PRECONDITION
    )
    assert client.store(renewed, KEYS, rows).count(Outcome.STORED) == 4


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
