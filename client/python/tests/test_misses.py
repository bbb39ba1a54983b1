"""Why a lookup missed, and how much of a prompt the hit rate counts."""

import dataclasses
from unittest import mock

import pytest
from support import SPEC, chain, counted_tokens, eventually, noise, segments
from tenants import bound_to_another_user

import kvtier
from kvtier import Code, Miss, MissReason
from kvtier._attachment import Attachment

ROWS = noise((3, 4096))


@pytest.fixture
def daemon(start_daemon):
    """Without an SSD, so that a prune empties RAM."""
    return start_daemon()


def test_the_tail_counts_as_requested(client, daemon):
    space = client.open(SPEC)
    client.store(space, chain(3), segments(ROWS))
    with client.acquire(space, chain(3), tail_tokens=5) as lease:
        assert client.restore(lease, segments(ROWS.copy())).complete
    assert counted_tokens(daemon) == (48, 53)
    assert not client.acquire(space, [], tail_tokens=7).error
    assert counted_tokens(daemon) == (48, 60)


def test_counting_a_miss_does_not_wait_for_the_daemon(client, daemon, monkeypatch):
    monkeypatch.setattr("kvtier.client.LOOKUP_SECONDS", 1000)
    space = client.open(SPEC)
    daemon.freeze()
    for number in range(100):
        client.count_miss(space, 3, request_id=str(number // 2))
    client.count_miss(space, 1)
    daemon.thaw()
    eventually(lambda: counted_tokens(daemon) == (0, 50 * 3 + 1))
    with pytest.raises(ValueError, match="-1"):
        client.count_miss(space, -1)


def test_a_lease_says_why_it_found_no_more(client, daemon):
    space = client.open(SPEC)
    client.store(space, chain(3), segments(ROWS))
    assert client.acquire(space, chain(3)).miss == Miss()
    assert client.acquire(space, chain(4)).miss == Miss(MissReason.NEVER_SEEN)

    drifted = client.open(dataclasses.replace(SPEC, key_dtype="fp8", tensor_parallel=2))
    reason, _, fields = client.acquire(drifted, chain(3)).miss
    assert (reason, set(fields)) == (MissReason.OTHER_NAMESPACE, {"key_dtype", "tensor_parallel"})

    eventually(lambda: daemon.command("status")["leases"] == 0)
    daemon.command("prune", "--to", "0", "--yes")
    reason, seconds_ago, _ = client.acquire(space, chain(3)).miss
    assert reason == MissReason.EVICTED and 0 <= seconds_ago < 120


def test_a_forbidden_tenant_is_asked_for_rarely_and_works_once_it_is_allowed(
    client, daemon, caplog, monkeypatch
):
    monkeypatch.setattr("kvtier._open_namespaces._DENIAL_SECONDS", 1000)
    spec = dataclasses.replace(SPEC, tenant="team-b")
    with (
        bound_to_another_user(daemon, "team-b"),
        mock.patch.object(Attachment, "call", autospec=True, side_effect=Attachment.call) as call,
    ):
        assert client.check_daemon() is None
        caplog.clear()
        for _ in range(20):
            space = client.open(spec)
            errors = [
                space.error,
                client.acquire(space, chain(3)).error,
                client.store(space, chain(3), segments(ROWS)).error,
            ]
            assert {error.code for error in errors} == {Code.PERMISSION_DENIED}
        assert [each.args[1] for each in call.call_args_list].count("OpenNamespace") == 1
    assert len(caplog.records) == 1 and "team-b" not in caplog.text
    client._connection.attached().namespaces._denials["team-b"].until._end = 0
    assert client.store(space, chain(3), segments(ROWS)).count(kvtier.Outcome.STORED) == 3
