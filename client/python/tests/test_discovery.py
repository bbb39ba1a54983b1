"""How a client that is given no directory finds its daemon."""

import os

import pytest
from support import SPEC, chain, eventually, noise, segments

import kvtier
from kvtier._sockets import check_listening, find_daemon

NOBODY = 65534


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The user's own and the system's directory, neither of which exists yet."""
    monkeypatch.delenv("KVTIER_RUNTIME_DIR", raising=False)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    monkeypatch.setenv("KVTIER_SYSTEM_RUNTIME_DIR", str(tmp_path / "system"))
    return tmp_path / "kvtier", tmp_path / "system"


def publish(client):
    return client.store(client.open(SPEC), chain(1), segments(noise((1, 4096))))


def test_the_users_own_daemon_comes_first_while_it_runs(places, start_daemon, monkeypatch):
    own, system = start_daemon(), start_daemon()
    places[0].symlink_to(own.runtime_dir)
    places[1].symlink_to(system.runtime_dir)
    with kvtier.Client() as client:
        assert publish(client).error is None
        assert own.command("status")["workers"] == 1

    own.kill()
    assert (places[0] / "cache.sock").exists()
    with kvtier.Client() as client:
        assert publish(client).error is None
        assert system.command("status")["workers"] == 1

    monkeypatch.setenv("KVTIER_RUNTIME_DIR", str(places[0]))
    with kvtier.Client() as client:
        assert "systemctl start kvtier" in str(publish(client).error)


@pytest.mark.parametrize("first", [0, 1])
def test_an_early_client_finds_the_first_daemon_and_stays_with_it(places, start_daemon, first):
    daemon, other = start_daemon(), start_daemon()
    with kvtier.Client() as client:
        assert f"{places[0]} or {places[1]}" in str(publish(client).error)
        places[first].symlink_to(daemon.runtime_dir)
        assert publish(client).error is None
        places[1 - first].symlink_to(other.runtime_dir)
        daemon.kill()
        eventually(lambda: "no daemon is running" in str(publish(client).error))
        daemon.start()
        assert publish(client).error is None
        assert other.command("status")["workers"] == 0


def test_a_user_who_is_shut_out_is_told_to_join_the_group(places, start_daemon):
    system = start_daemon()
    places[1].symlink_to(system.runtime_dir)
    system.runtime_dir.chmod(0)
    user = os.geteuid()
    os.seteuid(user or NOBODY)  # Root would be let in.
    try:
        with pytest.raises(kvtier.CacheError, match=r"usermod -aG kvtier .* log in again"):
            check_listening(f"{find_daemon()}/cache.sock")
    finally:
        os.seteuid(user)
        system.runtime_dir.chmod(0o700)
