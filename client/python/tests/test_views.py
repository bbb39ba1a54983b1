"""Views, with and without the operator's grant of the arena."""

import threading
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest
from support import SPEC, chain, damage, noise, segments

import kvtier
from kvtier import Shortfall

KEYS = chain(4)
DATA = noise((4, 8192))
MIB = 1 << 20


@pytest.fixture(params=["on", "off"])
def daemon(request, start_daemon):
    return start_daemon("--ram", "16MiB", "--ssd", "256MiB", "--arena-view", request.param)


@pytest.fixture
def space(client):
    space = client.open(SPEC)
    assert client.store(space, KEYS, segments(DATA)).error is None
    return space


def test_a_view_shows_the_bytes_and_says_whether_the_lease_held(client, space):
    lease = client.acquire(space, KEYS)
    with client.view(lease, 1) as view:
        assert [segment.position for segment in view.segments] == [1, 2, 3]
        (piece,) = view.segments[1].pieces
        assert np.array_equal(piece, DATA[2]) and not piece.flags.writeable
    assert view.held and view.end_position == 4
    with client.view(lease, max_bytes=2 * 8192) as small:
        assert (len(small.segments), small.end_position) == (2, 2)
    with client.view(lease) as late:
        assert lease.release()
    assert not late.held
    ended = client.view(lease)
    assert ended.result.error and not ended.segments and not ended.close()


def test_a_view_ends_at_a_damaged_segment(client, daemon, space):
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, DATA[2].tobytes())
    daemon.start()
    with client.view(client.acquire(space, KEYS)) as view:
        assert np.array_equal([segment.pieces[0] for segment in view.segments], DATA[:2])
    assert view.held and view.end_position == view.result.valid_length == 2
    assert view.result.shortfall == Shortfall.DAMAGED


def test_by_default_a_view_shows_nothing_but_its_own_segments(start_daemon):
    with kvtier.Client(start_daemon().runtime_dir) as client:
        ours, theirs = (
            client.open(kvtier.NamespaceSpec(model="m", tokens_per_segment=1, tenant=tenant))
            for tenant in "ab"
        )

        def use_theirs():
            client.store(theirs, KEYS, segments(np.zeros_like(DATA)))
            assert client.view(client.acquire(theirs, KEYS)).result.valid_length == 4

        arenas = Path("/proc/self/maps").read_text().count("kvtier-arena")
        use_theirs()
        client.store(ours, KEYS, segments(DATA))
        with client.view(client.acquire(ours, KEYS)) as view:
            (piece,) = view.segments[0].pieces
        use_theirs()
        assert np.array_equal(piece.base, DATA.ravel())
        assert Path("/proc/self/maps").read_text().count("kvtier-arena") <= arenas


@pytest.mark.parametrize("call", ["restore", "joined restore", "view"])
def test_long_ssd_hits_that_together_exceed_ram_are_all_delivered(client, daemon, call):
    users, positions = 8, 8
    space, data = client.open(SPEC), noise((positions, MIB))
    for user in range(users):
        client.store(space, chain(positions, str(user)), segments(data + user))
        daemon.command("flush")
    daemon.start()
    together = threading.Barrier(users)

    def use(user):
        back, reached = np.zeros_like(data), 0
        with client.acquire(space, chain(positions, str(user)), timeout=20) as lease:
            together.wait(20)
            if call != "view":
                own = lease if call == "restore" else client.join(lease.token)
                assert client.restore(own, segments(back)).complete
            while call == "view" and reached < positions:
                with client.view(lease, reached) as view:
                    for position, _, pieces in view.segments:
                        back[position] = np.concatenate(pieces)
                assert view.held and view.result.complete
                reached = view.end_position
        assert np.array_equal(back, data + user)

    with futures.ThreadPoolExecutor(users) as pool:
        list(pool.map(use, range(users)))


@pytest.mark.parametrize("daemon", ["on"], indirect=True)
def test_a_view_waits_for_the_views_that_fill_ram(client, daemon):
    space, data = client.open(SPEC), noise((1, 6 * MIB))
    for name in "abc":
        client.store(space, chain(1, name), segments(data))
        daemon.command("flush")
    first, _second = (client.view(client.acquire(space, chain(1, name))) for name in "ab")
    with futures.ThreadPoolExecutor() as pool:
        third = pool.submit(client.view, client.acquire(space, chain(1, "c")), timeout=60)
        assert futures.wait([third], 0.5).not_done
        first.close()
        assert third.result().result.valid_length == 1
