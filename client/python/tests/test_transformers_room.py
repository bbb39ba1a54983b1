"""A model on the CPU is restored into shared memory, which is reused only when that is safe."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from support import eventually
from tiny_models import ARCHITECTURES, GREEDY, prompt, run, tiny

from kvtier.transformers import PrefixCache, _room, attach

FORKING = """
import os, sys, kvtier
from kvtier.transformers import PrefixCache
from tiny_models import prompt, tiny
cache = PrefixCache(tiny(), kvtier.Client(sys.argv[1]), tokens_per_segment=8)
one, other = prompt(33), prompt(33).flip(1)
cache.prefill(one), cache.prefill(other)
view = cache.prefill(one).cache.layers[0].keys.numpy()
(reading, writing), before = os.pipe(), view.tobytes()
if (child := os.fork()) == 0:
    os.close(writing)
    os.read(reading, 1)
    os._exit(view.tobytes() != before)
view += 1
del view
assert cache.prefill(other).usage.restored_tokens == 32
os.close(writing)
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def cache(client):
    model = tiny()
    with PrefixCache(model, client, tokens_per_segment=8) as cache:
        cache.prefill(prompt(64))
        cache.prefill(prompt(64).flip(1))
        yield cache


@pytest.fixture
def copied(client, monkeypatch):
    """Gets an entry for each restore that the client copies itself."""
    calls, restore = [], client.restore
    monkeypatch.setattr(client, "restore", lambda *a, **k: calls.append(1) or restore(*a, **k))
    return calls


def restored_keys(cache, length=33):
    filled, usage = cache.prefill(prompt(length))
    assert usage.restored_tokens == length - 1
    return filled.layers[0].keys


def other_keys(cache):
    filled, usage = cache.prefill(prompt(64).flip(1)[:, :33])
    assert usage.restored_tokens == 32
    return filled.layers[0].keys


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_a_hit_is_the_same_with_and_without_the_room(client, copied, monkeypatch, model_type):
    model = tiny(model_type, **ARCHITECTURES[model_type])
    cache = PrefixCache(model, client, tokens_per_segment=8)
    cache.prefill(prompt(64))
    lengths = (17, 57, 25)
    direct = [run(cache, model, length)[0] for length in lengths]
    assert not copied
    monkeypatch.setattr(_room, "MOST_BYTES", 0)
    cache = PrefixCache(model, client, tokens_per_segment=8)
    assert all(map(torch.equal, direct, [run(cache, model, length)[0] for length in lengths]))
    assert len(copied) == len(lengths)


def test_the_room_is_reused_once_its_tensors_are_gone(cache, copied):
    first, second = (restored_keys(cache, length).data_ptr() for length in (33, 17))
    assert first == second
    assert not copied


def test_a_view_that_the_caller_keeps_is_never_overwritten(cache, copied):
    view = restored_keys(cache)[0, 1]
    before = view.clone()
    assert not torch.equal(other_keys(cache)[0, 1], before)
    assert torch.equal(view, before)
    assert len(copied) == 1


def test_a_copy_of_a_restored_tensor_is_no_larger_than_the_tensor(cache):
    restored_keys(cache, 57)
    keys = restored_keys(cache, 9)
    assert copy.deepcopy(keys).untyped_storage().nbytes() == keys.nbytes


def test_a_forked_child_keeps_the_bytes_that_it_had(daemon):
    env = {**os.environ, "GRPC_ENABLE_FORK_SUPPORT": "0", "PYTHONPATH": os.path.dirname(__file__)}
    subprocess.run([sys.executable, "-c", FORKING, daemon.runtime_dir], env=env, check=True)


def test_a_room_that_a_stalled_daemon_may_write_into_is_abandoned(cache, client, daemon):
    expected, load, regions = restored_keys(cache).clone(), client.load, []

    def frozen_load(lease, placements, timeout):
        daemon.freeze()
        return recorded_load(lease, placements, 0.2)

    def recorded_load(lease, placements, timeout):
        regions.append(placements[0].region.memory.id)
        return load(lease, placements, timeout=timeout)

    client.load = frozen_load
    filled, usage = cache.prefill(prompt(33))
    assert (usage.restored_tokens, usage.reasons) == (0, ["the daemon did not answer in time"])
    assert torch.equal(filled.layers[0].keys, expected)
    daemon.thaw()
    client.load = recorded_load
    assert torch.equal(restored_keys(cache), expected)
    assert len(set(regions)) == 2


def test_without_memory_for_a_room_the_client_copies(cache, copied, monkeypatch):
    def refuse(size):
        raise OSError("Cannot allocate memory")

    monkeypatch.setattr(_room, "SharedMemory", refuse)
    restored_keys(cache)
    assert len(copied) == 1


def test_the_room_outlives_the_daemon_and_ends_with_its_owner(cache, client, daemon):
    expected = restored_keys(cache).clone()
    daemon.command("flush")
    daemon.start()
    eventually(lambda: cache.prefill(prompt(33)).usage.restored_tokens == 32)
    assert torch.equal(restored_keys(cache), expected)
    regions = daemon.command("status")["regions"]
    cache.close()
    eventually(lambda: daemon.command("status")["regions"] < regions)


def test_an_attachment_that_keeps_nothing_has_no_room(client, copied):
    model = tiny()
    with attach(model, client, tokens_per_segment=8, keep_last=False) as attachment:
        for _ in range(2):
            model.generate(prompt(33), **GREEDY)
        assert (attachment.usage.restored_tokens, len(copied)) == (32, 1)
