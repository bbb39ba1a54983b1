"""Times the backend's calls on SGLang's real host pools, against a bare `load` and `publish`.

It is a benchmark that borrows the tests' fixtures, so pytest runs it only when it is named. A call
has 128 pages of 1 MiB, in random order. Each round alternates between the calls.
"""

import statistics
import time
from collections import defaultdict

import numpy as np
import pytest
import torch
from hicache_rig import PAGE, PRIVATE_POOL
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from support import SPEC, chain, eventually, placements

import kvtier

PAGES, PAGE_BYTES, ROUNDS = 128, 1 << 20, 21
# In gigabytes. A small pool has fewer than 128 spare pages, so it takes several loads for a call.
POOLS = {"shared": ("5", {}), "shared, small": ("1", {}), "private": ("1", PRIVATE_POOL)}


@pytest.fixture
def daemon(start_daemon):
    daemon = start_daemon("--ram", "1GiB")
    eventually(lambda: daemon.command("status")["arena_touched_bytes"] >= 1 << 30)
    return daemon


def device_pool():
    shape = (PAGE, PAGE, torch.bfloat16, 8, 128, 16)
    return MHATokenToKVPool(*shape, "cpu", False, enable_alt_stream=False)


def backend_calls(server):
    slots = server.allocate("kv", PAGES).view(PAGES, -1)[torch.randperm(PAGES)].flatten()

    def call(method):
        return lambda keys: all(method([key.hex() for key in keys], slots))

    return call(server.backend.batch_set_v1), call(server.backend.batch_get_v1)


def bare_calls(client):
    space = client.open(SPEC)
    region = client.register_paged([kvtier.shared_array((PAGES, PAGE_BYTES), np.uint8)])
    places = placements(region, np.random.default_rng(0).permutation(PAGES).tolist())

    def load(keys):
        with client.acquire(space, keys) as lease:
            return client.load(lease, places).result().complete

    return lambda keys: not client.publish(space, keys, places).result().error, load


def test_rates(start_server, client):
    calls = {"bare": bare_calls(client)}
    for name, (size, extra) in POOLS.items():
        calls[name] = backend_calls(
            start_server("--hicache-size", size, kv=device_pool, extra=extra)
        )
    seconds = defaultdict(list)
    for number in range(1 + ROUNDS):
        for name, pair in calls.items():
            keys = chain(PAGES, f"{name} {number}")
            for direction, call in zip(("publish", "restore"), pair, strict=True):
                started = time.perf_counter()
                assert call(keys)
                seconds[direction, name].append(time.perf_counter() - started)
    for (direction, name), times in sorted(seconds.items()):
        ratios = np.divide(seconds[direction, "bare"], times)[1:]
        rate = PAGES * PAGE_BYTES / statistics.median(times[1:]) / 1e9
        spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print(f"\n{direction} {name:<14}{rate:5.1f} GB/s  {spread}", end="")
