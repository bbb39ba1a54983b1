"""Watching a namespace, and the notes that a watcher gets."""

import queue
import threading

import numpy as np
import pytest
from support import SPEC, chain, noise, placements, segments

import kvtier
from kvtier import Code, Reset

ROWS = noise((3, 4096))
NOTES = {0: b"first", 2: b"third"}


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--ssd", "256MiB", "--keep-notes", "on")


class Mirror:
    def __init__(self, watch):
        self.updates, self.positions, self.resets = iter(watch), {}, []

    def read(self):
        update = next(self.updates)
        if update.reset != Reset.NONE:
            self.positions.clear()
            self.resets.append(update.reset)
        for each in update.positions:
            self.positions[each.key] = each
            if not each.stored:
                del self.positions[each.key]
        return update

    def read_until(self, condition):
        while not condition():
            self.read()

    def snapshot(self):
        while not self.read().ends_snapshot:
            pass
        return list(self.positions.values())


def test_a_snapshot_is_followed_by_the_changes_and_by_a_restarted_daemons(client, daemon):
    space, keys = client.open(SPEC), chain(3)
    client.store(space, keys, segments(ROWS[:2]))
    with client.watch(space) as watch:
        mirror = Mirror(watch)
        assert [each[:2] for each in mirror.snapshot()] == [(keys[0], b""), (keys[1], keys[0])]
        client.store(space, keys, segments(ROWS))
        daemon.command("flush")
        mirror.read_until(lambda: sum(each.on_ssd for each in mirror.positions.values()) == 3)

        daemon.kill()
        mirror.read_until(lambda: Reset.LOST in mirror.resets)
        daemon.start()
        mirror.read_until(lambda: len(mirror.positions) == 3)
        assert mirror.resets[:3] == [Reset.START, Reset.LOST, Reset.START]
        assert not any(each.in_ram for each in mirror.positions.values())

        daemon.command("invalidate", SPEC.model, "--yes")
        assert list(mirror.updates)[-1].error.code == Code.FAILED_PRECONDITION


@pytest.mark.parametrize("path", ["publish", "store", "batches", "inline"])
def test_notes_reach_a_watcher_after_a_restart(client, daemon, monkeypatch, path):
    space, keys = client.open(SPEC), chain(3)
    if path == "publish":
        region = client.register_paged([kvtier.shared_array(ROWS.shape, np.uint8)])
        result = client.publish(space, keys, placements(region, range(3)), notes=NOTES).result()
    else:
        if path == "batches":
            monkeypatch.setattr("kvtier._store.BATCH_BYTES", 4096)
        result = client.store(space, keys, segments(ROWS), notes=NOTES, inline=path == "inline")
    assert result.count(kvtier.Outcome.STORED) == 3
    daemon.command("flush")
    daemon.start()
    mirror = Mirror(client.watch(space))
    mirror.read_until(lambda: len(mirror.positions) == 3)
    assert [mirror.positions[key].note for key in keys] == [b"first", b"", b"third"]


@pytest.mark.parametrize("inline", [False, True])
def test_a_note_that_is_too_large_is_refused(client, inline):
    space = client.open(SPEC)
    notes = {2: bytes(client.max_note_bytes + 1)}
    error = client.store(space, chain(3), segments(ROWS), notes=notes, inline=inline).error
    assert error.code == Code.INVALID_ARGUMENT and str(client.max_note_bytes) in error.message
    assert client.probe(space, chain(3)).length == 0


def test_a_daemon_that_keeps_no_notes_stores_the_segments_alone(start_daemon):
    with kvtier.Client(start_daemon().runtime_dir) as client:
        space = client.open(SPEC)
        assert client.max_note_bytes == 0
        assert not client.store(space, chain(3), segments(ROWS), notes=NOTES).error
        assert [each.note for each in Mirror(client.watch(space)).snapshot()] == [b""] * 3


@pytest.mark.parametrize("closed", ["watch", "client"])
@pytest.mark.parametrize("has_daemon", [True, False])
def test_another_thread_can_end_a_watch(client, daemon, closed, has_daemon):
    watch, updates = client.watch(client.open(SPEC)), queue.SimpleQueue()
    if not has_daemon:
        daemon.kill()
    reader = threading.Thread(target=lambda: [updates.put(each) for each in watch], daemon=True)
    reader.start()
    assert updates.get().reset == (Reset.START if has_daemon else Reset.LOST)
    (watch if closed == "watch" else client).close()
    reader.join()
