"""Namespaces that come and go, as with every update of a model's weights."""

import dataclasses
import gc
import time

import pytest
from support import SPEC, chain, eventually

import kvtier
from kvtier import Code, Outcome, Segment
from kvtier._session import Session

KEYS = chain(1)
MOST_OPEN = 1024  # For one worker.


def weights(step):
    return dataclasses.replace(SPEC, weights=str(step))


def stores(client, space):
    return client.store(space, KEYS, [Segment(0, b"payload")], inline=True).error is None


@pytest.fixture
def daemon(start_daemon):
    return start_daemon()


@pytest.mark.parametrize("opened", [True, False])
def test_updates_past_the_limit_all_store_and_leave_nothing_in_the_client(client, opened):
    def update(steps):
        for step in steps:
            space = client.open(weights(step)) if opened else kvtier.Namespace(weights(step))
            assert stores(client, space), step
        gc.collect()
        return len(gc.get_objects())

    before = update(range(100))
    assert update(range(100, MOST_OPEN + 200)) - before < 500


def test_a_refusal_gives_misses_with_its_reason_until_there_is_room(client):
    spaces = [client.open(weights(step)) for step in range(MOST_OPEN)]
    refused = client.open(SPEC)
    assert spaces[-1].error is None and refused.error.code == Code.RESOURCE_EXHAUSTED
    miss = client.acquire(refused, KEYS)
    assert not miss.is_hit and "limit" in str(miss.error)
    del spaces[0]
    assert stores(client, refused) and refused.error is None


def test_a_namespace_stays_open_for_its_other_references_and_keeps_what_it_stored(client):
    first, second = client.open(SPEC), kvtier.Namespace(SPEC)
    assert client.store(second, KEYS, [Segment(0, b"payload")]).outcomes == (Outcome.STORED,)
    del first
    client.open(weights(1))  # It waits for any close that is under way.
    assert client.probe(second, KEYS).length == 1
    del second
    assert client.probe(kvtier.Namespace(SPEC), KEYS).length == 1


def test_a_slow_close_does_not_overtake_the_next_open(client, monkeypatch):
    call, closed = Session.call, []

    def close_slowly(session, method, *arguments):
        if method != "CloseNamespace":
            return call(session, method, *arguments)
        time.sleep(0.3)
        closed.append(call(session, method, *arguments))

    monkeypatch.setattr(Session, "call", close_slowly)
    client.open(SPEC)
    again = client.open(SPEC)
    eventually(lambda: closed)
    assert stores(client, again)


def test_a_namespace_that_no_daemon_has_opened_is_refused_after_an_invalidation(client, daemon):
    daemon.kill()
    unanswered, built = client.open(SPEC), kvtier.Namespace(weights(1))
    other = client.open(dataclasses.replace(SPEC, model="other"))
    client.close()
    daemon.start()
    time.sleep(2.1)  # Generations count whole seconds, and a fresh namespace takes any.
    daemon.command("invalidate", SPEC.model, "--yes")
    with kvtier.Client(daemon.runtime_dir) as later:
        for space in (unanswered, built):
            assert later.probe(space, KEYS).error.code == Code.FAILED_PRECONDITION
        assert stores(later, other) and stores(later, later.open(SPEC))
