"""The daemon copies straight into SGLang's host pool, and never into a page that was reused."""

import pytest
import torch
from hicache_rig import PAGE, PRIVATE_POOL, keys_of, mla, prompt
from sglang.srt.mem_cache.storage import mmap as allocators
from support import damage, eventually

import kvtier
from kvtier._arrays import locate
from kvtier.memory import memory_holding

PROMPT = prompt(10)
KEYS = keys_of(PROMPT)


@pytest.fixture
def calls(monkeypatch):
    """The names of the client's transfers, as they are made."""
    made = []

    def record(name):
        method = getattr(kvtier.Client, name)

        def recorded(*arguments, **options):
            made.append(name)
            return method(*arguments, **options)

        monkeypatch.setattr(kvtier.Client, name, recorded)

    for name in ("load", "publish", "restore", "store"):
        record(name)
    return made


@pytest.fixture
def stall(daemon):
    """Freezes the daemon under a load, frees its slots as SGLang would, and returns them."""
    load = kvtier.Client.load

    def frozen_load(client, lease, placements, timeout):
        daemon.freeze()
        return load(client, lease, placements, timeout=0.2)

    def run(server):
        assert server.write(PROMPT) == 10
        slots = server.allocate("kv", 10)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(kvtier.Client, "load", frozen_load)
            assert server.backend.batch_get_v1(KEYS, slots) == [False] * 10
        server.controller.mem_pool_host.free(slots)
        return slots

    return run


def every_free_slot(server):
    """Allocates them a few pages at a time, through the group as the radix tree does."""
    group, parts = server.controller.mem_pool_host, []
    while free := group.available_size():
        parts.append(group.alloc(min(free, 7 * PAGE)))
    slots = torch.cat(parts)
    assert len(slots.unique()) == len(slots)
    pages = slots.view(-1, PAGE)
    assert pages.equal(pages[:, :1] // PAGE * PAGE + torch.arange(PAGE))
    return slots


def is_back_in_use(server, stalled):
    server.pools["kv"].clear()
    return torch.isin(stalled[0], every_free_slot(server))


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
@pytest.mark.parametrize("options", [{}, {"kv": mla}], ids=["mha", "mla"])
def test_shared_and_private_pools_restore_each_others_pages(start_server, calls, layout, options):
    flags, other = ("--hicache-mem-layout", layout), prompt(10, seed=1)
    shared = start_server(*flags, **options)
    assert shared.write(PROMPT) == 10
    private = start_server(*flags, **options, extra=PRIVATE_POOL)
    assert (private.prefetch(PROMPT), private.write(other)) == (10, 10)
    assert shared.prefetch(other) == 10
    assert calls == ["publish", "restore", "store", "load"]


def test_other_pools_are_published_in_place_and_restored_through_the_client(start_server, calls):
    server, tails = start_server(pools=["swa", "mamba"]), {"swa": 3, "mamba": 1}
    server.write(PROMPT, tails=tails)
    assert server.prefetch(PROMPT, tails=tails) == 10
    assert calls == ["publish"] * 3 + ["load", "restore", "restore"]


def test_without_the_plugin_the_pool_is_not_mapped(start_server, calls, monkeypatch):
    monkeypatch.setattr(allocators, "alloc_shm", allocators.alloc_shm.__wrapped__)
    server = start_server()
    assert server.pools["kv"].available_size() == server.pools["kv"].size
    assert (server.write(PROMPT), server.prefetch(PROMPT)) == (10, 10)
    assert calls == ["store", "restore"]


def test_a_pool_that_is_only_a_buffer_sets_no_page_aside(start_server, calls, monkeypatch):
    memory = type("Memory", (), {"hicache_host_memory_mode": "buffer_only"})
    monkeypatch.setattr("kvtier.sglang.spare_pages.get_memory", memory)
    server = start_server()
    assert server.pools["kv"].available_size() == server.pools["kv"].size
    assert (server.write(PROMPT), server.prefetch(PROMPT)) == (10, 10)
    assert calls == ["publish", "restore"]


def test_the_plugin_leaves_the_pools_of_other_backends_alone(start_server, monkeypatch):
    start_server()
    assert memory_holding(locate(allocators.alloc_shm((8,), torch.int32)[0]))
    config = '{"allocator": "shm", "module_path": "another"}'
    memory = type("Memory", (), {"hicache_storage_backend_extra_config": config})
    monkeypatch.setattr("sglang.srt.runtime_context.get_memory", memory)
    assert not memory_holding(locate(allocators.alloc_shm((8,), torch.int32)[0]))


def test_a_pool_that_the_daemon_refuses_sets_as_many_pages_aside(start_server, calls, monkeypatch):
    def refuse(*_, **__):
        raise kvtier.CacheError(kvtier.Code.RESOURCE_EXHAUSTED, "too many regions")

    free = start_server().pools["kv"].available_size()
    monkeypatch.setattr(kvtier.Client, "register", refuse)
    server = start_server()
    assert server.pools["kv"].available_size() == free
    assert (server.write(PROMPT), server.prefetch(PROMPT)) == (10, 10)
    assert calls == ["store", "restore"]


def test_damage_in_a_later_part_of_a_call_keeps_the_pages_before_it(start_server, daemon, calls):
    server, long = start_server(), prompt(60)
    server.write(long)
    daemon.command("flush")
    daemon.kill()
    page = server.content("kv", keys_of(long)[40]).view(torch.uint8)
    damage(daemon.ssd_dir, page[:64].numpy().tobytes())
    daemon.start()
    assert server.prefetch(long) == 40
    assert "restore" not in calls


@pytest.mark.parametrize("event", ["nothing", "flush", "detach"])
def test_the_pages_of_a_stalled_load_are_not_handed_out(start_server, stall, event):
    other_rank, server = start_server(), start_server()
    other_rank.allocate("kv", 10)  # As many as the stalled rank writes from.
    stalled = stall(server)
    if event == "flush":
        for each in (server, other_rank):
            each.controller.reset()
            each.controller.mem_pool_host.clear()
    elif event == "detach":
        server.close()
    for _ in range(2):
        slots = every_free_slot(server)
        assert not torch.isin(slots, stalled).any()
        assert len(slots) == other_rank.pools["kv"].available_size()
        server.controller.mem_pool_host.free(slots)


@pytest.mark.parametrize("end", ["thaw", "start"])
def test_pages_return_and_loads_go_on_once_the_daemon_wakes_or_is_replaced(
    start_server, daemon, stall, calls, end
):
    server = start_server()
    stalled = stall(server)
    pool, slots = server.pools["kv"], every_free_slot(server)
    pool.k_buffer[slots] = pool.v_buffer[slots] = 1
    getattr(daemon, end)()
    eventually(lambda: is_back_in_use(server, stalled))
    assert (pool.k_buffer[slots] == 1).all() and (pool.v_buffer[slots] == 1).all()
    pool.clear()
    eventually(lambda: server.backend._client.check_daemon() is None)
    eventually(lambda: all(server.backend.batch_set_v1(KEYS, server.fill("kv", KEYS))))
    calls.clear()
    assert server.prefetch(PROMPT) == 10
    assert calls == ["load"]


def test_no_second_load_goes_into_the_pool_while_the_daemon_has_the_first(start_server, calls):
    server = start_server()
    server.write(PROMPT)
    assert server.pools["kv"].kvtier_spare_pages.lend(server.allocate("kv", 1))
    assert server.prefetch(PROMPT) == 10
    assert calls == ["publish", "restore"]


def test_a_backend_that_is_attached_again_uses_the_same_spare_pages(start_server, calls):
    server = start_server()
    server.write(PROMPT)
    free, config = server.pools["kv"].available_size(), server.backend._config
    server.close()
    backend = type(server.backend)(config)
    backend.register_mem_pool_host(server.pools["kv"])
    assert server.pools["kv"].available_size() == free
    slots = server.allocate("kv", 10)
    assert all(backend.batch_get_v1(KEYS, slots))
    backend.close()
    server.check("kv", KEYS, slots)
    assert calls == ["publish", "load"]
