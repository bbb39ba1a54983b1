"""Three daemons that get requests at random reach the hits of one daemon of their total size.

TEST_TRACE names a trace in Mooncake's format, in place of the generated conversations.
"""

import hashlib
import itertools
import json
import os
import random
import threading

import pytest

REQUESTS = int(os.environ.get("TEST_REQUESTS", 3000))
NODE_MIB = int(os.environ.get("TEST_NODE_MIB", 32))
# With its header, a segment takes the same 16 KiB in Valkey as in a daemon's RAM.
SEGMENT = 16384 - 256
# The daemons keep their defaults for how long to wait, and for what a prefill costs.
DEFAULTS = {"size": SEGMENT, "remote_wait_ms": 200, "prefill_us": 200}


def conversations():
    """Each turn extends one of the recent conversations, or begins one after a system prompt."""
    rng, ids, recent = random.Random(1), itertools.count(100), []
    while True:
        if not recent or rng.random() < 0.3:
            recent = [*recent[-400:], [rng.randrange(5)]]
        turns = recent[-1 - int(len(recent) * rng.random() ** 3)]
        if len(turns) < 60:
            turns += itertools.islice(ids, rng.randint(1, 6))
        yield list(turns)


def read_trace(path):
    with open(path) as lines:
        for request in map(json.loads, lines):
            yield request["hash_ids"][: request["input_length"] // 512]


@pytest.fixture(scope="module")
def trace():
    path = os.environ.get("TEST_TRACE")
    prompts = itertools.islice(read_trace(path) if path else conversations(), REQUESTS)

    def link(parent, block):
        return hashlib.sha256(parent + str(block).encode()).digest()

    return [list(itertools.accumulate(ids, link, initial=b""))[1:] for ids in prompts if ids]


def replay(trace, nodes, faults=()):
    """Unpaced. Each fault strikes from another thread, so that transfers are under way."""
    rng, hits, striking = random.Random(2), 0, []
    due = {len(trace) * (n + 1) // (len(faults) + 1): fault for n, fault in enumerate(faults)}
    for index, keys in enumerate(trace):
        if index in due:
            striking.append(threading.Thread(target=due[index]))
            striking[-1].start()
        node = rng.choice(nodes)
        length = node.restore(keys)
        hits += length
        if length < len(keys):
            node.store(keys, first=length)
    for thread in striking:
        thread.join()
    return hits


@pytest.fixture(scope="module")
def known():
    return {}


@pytest.fixture
def hits_of_one(trace, start_node, known):
    if not known:
        known["hits"] = replay(trace, [start_node(None, ram=f"{3 * NODE_MIB}MiB", size=SEGMENT)])
    return known["hits"]


def report(what, hits, hits_of_one, trace):
    blocks = sum(map(len, trace))
    print(
        f"\n{what}: {hits / blocks:.1%} of {blocks} blocks, {hits / hits_of_one:.3f} of one cache"
    )
    return hits / hits_of_one


def test_without_a_store_three_daemons_fall_short(trace, hits_of_one, start_node):
    nodes = [start_node(None, ram=f"{NODE_MIB}MiB", size=SEGMENT) for _ in range(3)]
    assert report("no store", replay(trace, nodes), hits_of_one, trace) < 0.9


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("kills", [False, True], ids=["calm", "kills"])
@pytest.mark.parametrize("kind", ["valkey", "garage"])
def test_with_a_store_they_match_one_cache(
    kind, kills, trace, hits_of_one, start_store, start_node
):
    # Valkey gets as much memory as the three daemons together. Garage has no limit.
    bounded = ["--maxmemory", f"{3 * NODE_MIB}mb", "--maxmemory-policy", "volatile-lru"]
    store = start_store(kind, *bounded, "--appendonly", "yes" if kills else "no")
    nodes = [start_node(store, ram=f"{NODE_MIB}MiB", **DEFAULTS) for _ in range(3)]

    def restart_store():
        store.kill()
        store.start()

    faults = [nodes[0].restart, restart_store, nodes[1].restart, restart_store, nodes[2].restart]
    hits = replay(trace, nodes, faults if kills else ())
    ratio = report(f"{kind}, {'kills' if kills else 'calm'}", hits, hits_of_one, trace)
    late = sum(node.remote()["fetch_late"] for node in nodes)
    print(f"{late} lookups did not wait for their fetch")
    assert ratio >= 0.9
    assert all(node.remote()["reads"] > 0 for node in nodes)
