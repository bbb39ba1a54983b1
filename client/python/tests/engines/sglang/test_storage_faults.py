"""No fault raises into SGLang's threads, outlasts its deadline or leaves a lease behind."""

import functools
import time

import pytest
import torch
from hicache_rig import PAGE, PRIVATE_POOL, keys_of, prompt
from sglang.srt.mem_cache.hicache_storage import PoolName, PoolTransfer
from support import damage, eventually

PROMPT = prompt(10)
IMPATIENT = {"lookup_timeout": 0.5, "transfer_timeout": 0.5}


@pytest.fixture(params=[{}, PRIVATE_POOL], ids=["shared pool", "private pool"])
def start_server(start_server, request):
    return functools.partial(start_server, extra=request.param)


def every_call(backend, keys, slots, pool=PoolName.KV):
    """Directly, because some of SGLang's versions would hide an exception."""
    transfers = [PoolTransfer(pool, slots, keys=keys)]
    return [
        backend.batch_exists_v2(keys, transfers).kv_hit_pages,
        *backend.batch_get_v2(transfers)[pool],
        *backend.batch_set_v2(transfers)[pool],
    ]


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_with_the_daemon_hung_or_gone_every_call_misses_in_time(start_server, daemon, fault, log):
    server, keys = start_server(settings=IMPATIENT), keys_of(PROMPT)
    eventually(lambda: server.write(PROMPT) == 10)
    daemon.command("flush")
    slots = server.fill("kv", keys)
    getattr(daemon, fault)()
    started = time.monotonic()
    assert server.prefetch(PROMPT) == 0
    assert server.write(prompt(10, seed=1)) == 0
    assert server.backend.batch_get_v1(keys, slots) == [False] * 10
    assert every_call(server.backend, keys, slots) == [0] + [False] * 20
    assert time.monotonic() - started < 8
    assert log.text.count("a lookup failed") == 1
    assert not any(key[:8] in log.text for key in keys)
    daemon.start()
    eventually(lambda: server.prefetch(PROMPT) == 10)


def test_a_daemon_that_wakes_late_touches_no_reused_page(start_server, daemon):
    server, other = start_server(settings=IMPATIENT), prompt(10, seed=1)
    eventually(lambda: server.write(PROMPT) == 10)
    slots = server.fill("kv", keys_of(other))
    daemon.freeze()
    assert not any(server.backend.batch_set_v1(keys_of(other), slots))
    assert not any(server.backend.batch_get_v1(keys_of(PROMPT), slots))
    memory = server.pools["kv"].kv_buffer.view(torch.uint8).zero_()
    daemon.thaw()
    eventually(lambda: server.backend.batch_exists(keys_of(PROMPT)) == 10)
    eventually(lambda: daemon.command("status")["holds"] == 0)
    assert not memory.any()
    assert server.prefetch(other) == 0


def test_a_server_starts_without_the_daemon_and_finds_it_later(start_server, daemon, log):
    daemon.kill()
    server = start_server()
    assert "every lookup misses until kvtierd is there" in log.text
    assert server.write(PROMPT) == 0
    daemon.start()
    assert server.write(PROMPT) == 10
    assert server.prefetch(PROMPT) == 10


def test_a_damaged_page_shortens_the_hit_and_is_stored_again(start_server, daemon):
    server = start_server()
    server.write(PROMPT)
    daemon.command("flush")
    daemon.kill()
    damage(
        daemon.ssd_dir,
        server.content("kv", keys_of(PROMPT)[6]).view(torch.uint8)[:64].numpy().tobytes(),
    )
    daemon.start()
    assert server.prefetch(PROMPT) == 6
    assert len(server.look_up(PROMPT).hash_value) == 6
    assert server.write(PROMPT) == 10
    assert server.prefetch(PROMPT) == 10


def test_pages_that_leave_between_lookup_and_transfer_are_a_miss(start_server, daemon):
    daemon.start("--policy", "lru", "--ram", "1MiB")
    server = start_server()
    server.write(PROMPT)
    operation = server.look_up(PROMPT)
    assert len(operation.hash_value) == 10
    eventually(lambda: daemon.command("status")["leases"] == 0, seconds=5)
    for seed in range(1, 5):
        server.write(prompt(50, seed))
    assert server.transfer(operation) == 0


def test_malformed_calls_are_misses(start_server):
    server, keys = start_server(), keys_of(PROMPT)
    slots = server.allocate("kv", 10)
    nothing = [0] + [False] * 20
    outside = slots + server.pools["kv"].size
    for bad_slots in (slots[:-PAGE], outside, -slots, slots + 1, slots.flip(0), None):
        assert every_call(server.backend, keys, bad_slots) == nothing
    assert every_call(server.backend, [None] * 10, slots) == nothing
    assert every_call(server.backend, [], slots[:0]) == [0]
    server.write(PROMPT)
    assert every_call(server.backend, keys, slots, PoolName.MAMBA) == nothing


def test_detaching_frees_all_that_the_server_held(start_server, daemon):
    server = start_server()
    server.write(PROMPT)
    server.close()
    eventually(lambda: daemon.command("status")["workers"] == 0, seconds=5)
    assert daemon.command("status")["regions"] == 0
    assert server.backend.batch_exists(keys_of(PROMPT)) == 0
