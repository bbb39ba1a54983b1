"""Pages go through SGLang's own threads, and the rig checks every byte that comes back."""

import pytest
import torch
from hicache_rig import PRIVATE_POOL, keys_of, mla, prompt

PROMPT = prompt(10)
LAYOUTS = {
    "layer_first": ("--hicache-mem-layout", "layer_first"),
    "page_first": ("--hicache-mem-layout", "page_first"),
    "page_first_direct": ("--hicache-mem-layout", "page_first_direct"),
    "page_head": ("--hicache-mem-layout", "page_head"),
}


def test_a_new_server_restores_the_stored_prefix(start_server):
    first = start_server()
    assert first.prefetch(PROMPT) == 0
    assert first.write(PROMPT) == 10
    second = start_server()
    assert second.prefetch(prompt(14)) == 10
    assert second.prefetch(PROMPT, first=4) == 6
    assert second.prefetch(prompt(10, seed=1)) == 0


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("allocator", ["default", "shm"])
def test_each_layout_is_restored_into_other_pages_and_nowhere_else(start_server, layout, allocator):
    start_server(*LAYOUTS[layout]).write(PROMPT)
    server = start_server(*LAYOUTS[layout], extra={"allocator": allocator})
    server.allocate("kv", 3)
    memory = server.pools["kv"].kv_buffer.view(torch.uint8).zero_()
    assert server.prefetch(PROMPT) == 10
    assert memory.count_nonzero() == 10 * server.content("kv", "").view(torch.uint8).numel()


@pytest.mark.parametrize("layout", ["layer_first", "page_first", "page_first_direct"])
def test_mla_is_restored_in_each_layout(start_server, layout):
    start_server(*LAYOUTS[layout], kv=mla).write(PROMPT)
    assert start_server(*LAYOUTS[layout], kv=mla).prefetch(PROMPT) == 10


def test_a_prompt_of_several_batches_is_one_chain_and_one_request(start_server, daemon):
    server = start_server()
    assert server.write(prompt(200)) == 200
    assert start_server().prefetch(prompt(200)) == 200
    assert server.prefetch(prompt(10, seed=1)) == 0
    assert daemon.command("status")["requests"] == 2


def test_pages_that_are_stored_already_count_as_written(start_server):
    server = start_server()
    assert server.write(prompt(4)) == 4
    assert server.write(PROMPT, first=6) == 4
    assert server.prefetch(PROMPT) == 4
    assert server.write(PROMPT) == 10
    assert server.prefetch(PROMPT) == 10
    assert server.backend.exists(keys_of(PROMPT)[9])
    assert not server.backend.exists(keys_of(prompt(11))[10])


def test_it_works_without_prefix_keys(start_server):
    server, keys = start_server(), keys_of(PROMPT)
    for part in (keys[5:], keys[:5]):
        assert all(server.backend.batch_set_v1(part, server.fill("kv", part)))
    assert server.prefetch(PROMPT) == 10


def test_it_copies_through_staging_if_the_daemon_shows_no_view(start_server, daemon):
    daemon.start("--policy", "lru", "--ram", "64MiB", "--arena-view", "off")
    start_server(extra=PRIVATE_POOL).write(PROMPT)
    assert start_server(extra=PRIVATE_POOL).prefetch(PROMPT) == 10


def test_each_rank_gets_its_own_pages_back(start_server):
    split = ("--tp-size", "2", "--pp-size", "2")
    ranks = [(0, 0), (0, 1), (1, 0), (1, 1)]
    for rank in ranks:
        assert start_server(*split, rank=rank).prefetch(PROMPT) == 0
        start_server(*split, rank=rank).write(PROMPT)
    assert [start_server(*split, rank=rank).prefetch(PROMPT) for rank in ranks] == [10] * 4


def test_mla_is_stored_once_and_recurrent_state_for_each_rank(start_server, daemon):
    def start(rank):
        return start_server("--tp-size", "2", kv=mla, pools=["mamba"], rank=(0, rank))

    state = {"mamba": 1}
    start(0).write(PROMPT, tails=state)
    assert start(1).prefetch(PROMPT) == 10
    assert start(1).prefetch(PROMPT, tails=state) == 0
    start(1).write(PROMPT, tails=state)
    assert [start(rank).prefetch(PROMPT, tails=state) for rank in (0, 1)] == [10, 10]
    assert daemon.command("status")["tiers"][0]["segments"] == 10 + 2


def test_recurrent_state_hits_only_where_it_was_stored(start_server):
    server, state = start_server(pools=["mamba"]), {"mamba": 1}
    server.write(prompt(4), tails=state)
    server.write(PROMPT, first=4, tails=state)
    server = start_server(pools=["mamba"])
    assert [server.prefetch(prompt(n), tails=state) for n in (3, 4, 9, 10, 12)] == [0, 4, 4, 10, 10]


def test_a_hit_ends_where_a_whole_window_and_a_state_both_do(start_server):
    server = start_server(pools=["swa", "mamba"])
    server.write(prompt(4), tails={"swa": 3, "mamba": 1})
    server.write(prompt(7), first=4, tails={"swa": 1, "mamba": 1})
    server.write(PROMPT, first=7, tails={"swa": 3})
    server = start_server(pools=["swa", "mamba"])
    assert server.prefetch(PROMPT, tails={"mamba": 1}) == 7
    assert server.prefetch(PROMPT, tails={"swa": 3}) == 10
    assert server.prefetch(PROMPT, tails={"swa": 3, "mamba": 1}) == 4
    assert server.prefetch(PROMPT, first=8, tails={"swa": 2}) == 2
