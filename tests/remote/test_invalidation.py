"""An invalidate or a clear on one node holds on all."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from nodes import chain, payload
from stores import eventually

KEYS = chain(4)


def succeeds(ran):
    assert ran.returncode == 0, ran.stderr


@pytest.mark.quick
def test_an_invalidate_holds_on_every_node_including_one_that_was_down(store, start_node):
    one, other, down = start_node(store), start_node(store), start_node(store, ssd="64MiB")
    one.share(KEYS)
    one.share(KEYS, one.open(model="spared"))
    assert other.restore(KEYS) == down.restore(KEYS) == 4
    down.daemon.command("flush")
    down.daemon.kill()

    succeeds(one.run("invalidate", "--yes", "--model", "test"))
    assert other.client.acquire(other.space, KEYS).error is not None
    one.daemon.kill()
    other.daemon.kill()
    down.restart()
    assert down.client.acquire(down.space, KEYS).error is not None
    assert down.restore(KEYS, down.open()) == 0
    assert down.restore(KEYS, down.open(model="spared")) == 4
    down.share(KEYS[:2], down.open())
    assert start_node(store).restore(KEYS) == 2


def test_a_tenants_clear_holds_on_every_node_and_deletes_its_objects(store, start_node):
    one, other, down = start_node(store), start_node(store), start_node(store, ssd="64MiB")
    one.share(KEYS, one.open(tenant="spared"))
    spared = store.objects()
    one.share(chain(1100, "more than a page of names"), one.open(tenant="gone", model="second"))
    one.share(KEYS, one.open(tenant="gone"))
    for node in other, down:
        assert node.restore(KEYS, node.open(tenant="gone")) == 4
    down.share(chain(1, "only this tenant's"), down.open(tenant="gone"))
    down.daemon.command("flush")
    down.daemon.kill()
    assert len(store.objects()) == 1109
    secret = payload(chain(1, "only this tenant's")[0], 8192).tobytes()

    def is_on_disk():
        return any(secret in file.read_bytes() for file in down.daemon.ssd_dir.iterdir())

    assert is_on_disk()

    succeeds(other.run("clear", "--yes", "--tenant", "gone"))
    assert store.objects() == spared
    down.restart()
    for node in one, other, down:
        assert node.restore(KEYS, node.open(tenant="gone")) == 0
        assert node.restore(KEYS, node.open(tenant="spared")) == 4
    eventually(lambda: not is_on_disk())


def test_raises_at_the_same_time_all_hold(store, start_node):
    nodes = [start_node(store) for _ in range(3)]
    for model in "abcd":
        nodes[0].share(KEYS, nodes[0].open(model=model))
    with ThreadPoolExecutor() as pool:
        for ran in pool.map(
            lambda node, m: node.run("invalidate", "--yes", "--model", m), nodes, "abc"
        ):
            succeeds(ran)
    eventually(lambda: store.record_count() == 1)
    for node in nodes:
        node.daemon.kill()
    new = start_node(store)
    assert [new.restore(KEYS, new.open(model=model)) for model in "abcd"] == [0, 0, 0, 4]


def test_any_node_restores_a_record_that_the_store_has_lost(store, start_node):
    one, other = start_node(store), start_node(store)
    one.share(KEYS)
    succeeds(one.run("invalidate", "--yes", "--model", "test"))
    one.daemon.kill()
    store.lose_records()
    eventually(lambda: store.record_count() == 1)
    other.daemon.kill()
    assert len(store.objects()) == 4
    assert start_node(store).restore(KEYS) == 0


def test_a_raise_that_the_store_misses_says_so_and_arrives_later(store, start_node):
    one, other = start_node(store), start_node(store)
    one.share(KEYS)
    assert other.restore(KEYS) == 4
    store.kill()
    ran = one.run("invalidate", "--yes", "--model", "test")
    assert ran.returncode == 1 and "the other nodes do not know yet" in ran.stderr
    assert one.restore(KEYS, one.open()) == 0
    one.restart()
    store.start()
    eventually(lambda: other.client.probe(other.space, KEYS).error is not None)
    assert other.restore(KEYS, other.open()) == 0


@pytest.mark.parametrize("guarded", [True, False])
def test_a_node_that_starts_without_the_store_waits_for_it_with_its_ssd(
    start_store, start_node, guarded
):
    store = start_store("garage")
    one = start_node(store)
    down = start_node(store, ssd="64MiB", **{} if guarded else {"ssd_waits_for_remote": "off"})
    for model in "test", "spared":
        down.share(KEYS, down.open(model=model))
    down.daemon.command("flush")
    down.daemon.kill()
    succeeds(one.run("invalidate", "--yes", "--model", "test"))
    store.kill()

    down.restart()
    assert down.restore(KEYS, down.open()) == (0 if guarded else 4)
    assert ("--ssd-waits-for-remote" in down.run("status").stdout) == guarded
    fresh = down.open(model="fresh")
    assert down.store(KEYS, fresh).error is None and down.restore(KEYS, fresh) == 4
    store.start()
    down.await_store()
    eventually(lambda: down.client.probe(down.open(model="spared"), KEYS).length == 4)
    assert down.restore(KEYS, down.open()) == 0
