"""What one node publishes, another restores."""

import time

import numpy as np
import pytest
from nodes import chain, payload
from stores import eventually

import kvtier
from kvtier import Group, HitRule


@pytest.mark.quick
@pytest.mark.parametrize("size", [8, 8192, 3 << 20])
def test_a_prefix_from_one_node_is_a_hit_on_another(store, start_node, size):
    one, other = start_node(store, size=size), start_node(store, size=size)
    keys = chain(12)
    one.share(keys[:10])
    assert other.client.probe(other.space, keys).length == 0
    assert other.restore(keys) == 10
    assert other.restore(chain(3, "never stored")) == 0
    assert other.restore(keys, other.open(key_dtype="fp8")) == 0
    assert other.restore(keys, other.open(tenant="other")) == 0
    assert other.remote()["read_bytes"] == one.remote()["written_bytes"] == 10 * size


@pytest.mark.quick
def test_the_stores_own_work_is_no_request_and_repeats_no_transfer(store, start_node):
    one, other = start_node(store), start_node(store)
    keys = chain(10)
    one.share(keys[:4])
    assert other.restore(keys) == 4
    one.share(keys)
    assert other.restore(keys) == 10
    other.await_idle()
    counted = ["requests", "restored_tokens", "leases", "holds", "loads"]
    assert [one.daemon.command("status")[name] for name in counted] == [0] * 5
    assert [other.daemon.command("status")[name] for name in counted] == [2, 14 * 512, 0, 0, 0]
    assert (one.remote()["writes"], one.remote()["reads"]) == (10, 0)
    assert (other.remote()["writes"], other.remote()["reads"]) == (0, 10)


def test_shards_windows_and_snapshots_are_fetched_as_far_as_they_make_a_hit(store, start_node):
    groups = [
        Group(replicated=True),
        Group(HitRule.TRAILING_WINDOW, window_segments=2),
        Group(HitRule.SNAPSHOT),
    ]
    shape = {"groups": groups, "tensor_parallel": 2}
    one, other = start_node(store), start_node(store)
    keys = chain(40)

    def part(position, group, shard):
        return payload(keys[position], 4096, 2 * group + (shard if group else 0))

    for shard, snapshots in enumerate([(5, 35, 38), (5, 35)]):  # One shard lacks the last.
        places = [(p, g) for p in range(40) for g in range(3) if g < 2 or p in snapshots]
        sources = [kvtier.Segment(p, part(p, g, shard), g) for p, g in places]
        assert one.client.store(one.open(**shape), keys, sources, shard=shard).error is None
    one.await_idle()

    with other.client.acquire(other.open(**shape), keys, timeout=30) as lease:
        assert lease.length == 36
        places = sorted([(p, 0) for p in range(36)] + [(34, 1), (35, 1), (35, 2)])
        for shard in range(2):
            targets = [kvtier.Segment(p, np.zeros(4096, np.uint8), g) for p, g in places]
            assert other.client.restore(lease, targets, shard=shard).valid_length == 36
            for (position, group), target in zip(places, targets, strict=True):
                assert np.array_equal(target.data, part(position, group, shard))
    assert other.remote()["reads"] == 36 + 2 * 3


DAMAGE = {
    "flipped": lambda own, other: own[:-1] + bytes([own[-1] ^ 1]),
    "flipped size": lambda own, other: own[:46] + bytes([own[46] ^ 1]) + own[47:],
    "truncated": lambda own, other: own[:-1],
    "empty": lambda own, other: b"",
    "too long": lambda own, other: own + b"x",
    "another's": lambda own, other: other,
    "foreign": lambda own, other: b"not ours" * 2000,
}


@pytest.mark.quick
def test_a_damaged_object_is_a_miss_and_the_next_publish_replaces_it(store, start_node):
    one, other, third = (start_node(store) for _ in range(3))
    for count, (name, damage) in enumerate(DAMAGE.items(), 1):
        keys = chain(3, name)
        one.share(keys[:2])
        before = store.objects()
        one.share(keys)
        (last,) = set(store.objects()) - set(before)
        store.write(last, damage(store.read(last), store.read(before[0])))
        assert other.restore(keys) == 2, name
        assert other.remote()["object_damaged"] == count
        other.share(keys)
        assert third.restore(keys) == 3, name


def test_a_split_value_that_has_lost_a_part_is_a_miss_and_is_uploaded_again(
    start_store, start_node
):
    store = start_store("valkey")
    one, other = (start_node(store, size=3 << 20) for _ in range(2))
    keys = chain(1)
    one.share(keys)
    names = store.objects()
    assert len(names) == 4 and all(len(store.read(name)) < 1 << 20 for name in names)
    store.ask("DEL", names[2])
    assert other.restore(keys) == 0
    assert one.restore(keys) == 1
    one.await_idle()
    store.ask("DEL", names[1])
    assert one.restore(keys) == 1
    one.await_idle()
    assert other.restore(keys) == 1


def test_a_hit_renews_the_expiry_and_the_generations_have_none(start_store, start_node):
    store = start_store("valkey")
    node = start_node(store, remote=store.address() + "?expiry_seconds=5000")
    assert node.run("clear", "--yes").returncode == 0
    node.share(chain(1))
    (name,) = store.objects()
    assert 4900 < store.ask("TTL", name) <= 5000
    store.ask("EXPIRE", name, 100)
    assert node.restore(chain(1)) == 1
    eventually(lambda: store.ask("TTL", name) > 4900)
    assert store.ask("TTL", "kvtier/v1/generations") == -1


def test_what_only_the_ssd_has_is_uploaded_to_a_store_that_lost_it(start_store, start_node):
    store = start_store("valkey")
    one, other = start_node(store, ssd="64MiB"), start_node(store)
    keys = chain(6)
    one.share(keys[:5])
    one.daemon.command("flush")
    one.restart()
    store.ask("FLUSHALL")
    assert one.store(keys, first=5).error is None
    one.await_idle()
    assert other.restore(keys) == 6


def test_a_prompt_that_is_longer_than_ram_keeps_its_start(start_store, start_node):
    store = start_store("valkey")
    one, other = start_node(store, size=65536), start_node(store, size=65536, ram="2MiB")
    one.share(chain(200))
    assert 20 <= other.restore(chain(200)) <= 32


def test_what_is_faster_to_compute_is_neither_uploaded_nor_fetched(start_store, start_node):
    store = start_store("valkey")
    slow, fast = start_node(store, size=16 << 20), start_node(store, size=16 << 20, prefill_us=10)
    fast.share(chain(2, "cheap"))
    assert fast.remote()["upload_declined"] == 1 and not store.objects()
    slow.share(chain(2))
    assert fast.restore(chain(2)) == 0
    fast.await_idle()
    assert (fast.remote()["fetch_declined"], fast.remote()["reads"]) == (1, 0)


def test_uploads_keep_to_their_rate_and_their_queue_is_bounded(start_store, start_node):
    store = start_store("valkey")
    node = start_node(store, size=1 << 20, remote_upload_rate="8MiB")
    start = time.monotonic()
    node.share(chain(17))
    assert time.monotonic() - start > 1.8 and node.remote()["writes"] == 17
    store.kill()
    eventually(lambda: node.remote()["bypass_reason"])
    node.size = 8
    for number in range(1030):
        assert node.store(chain(1, str(number))).error is None
    assert (node.remote()["pending_uploads"], node.remote()["upload_dropped"]) == (1024, 6)


def test_a_node_with_no_upload_rate_only_fetches(start_store, start_node):
    store = start_store("valkey")
    one, other = start_node(store), start_node(store, remote_upload_rate=0)
    one.share(chain(2))
    other.share(chain(2, "own"))
    assert other.restore(chain(2)) == len(store.objects()) == 2


def test_what_is_fetched_is_charged_to_its_tenant(start_store, start_node):
    store = start_store("valkey")
    one, other = start_node(store), start_node(store)
    one.share(chain(100), one.open(tenant="small"))
    other.daemon.command("limits", "--tenant", "small", "--ram-limit", "256KiB")
    assert 20 <= other.restore(chain(100), other.open(tenant="small")) <= 32
    other.await_idle()
    used = {row["tenant"]: row["ram_bytes"] for row in other.daemon.command("ls")["namespaces"]}
    assert used[""] == 0 and 20 * 8192 <= used["small"] <= 32 * 8192
