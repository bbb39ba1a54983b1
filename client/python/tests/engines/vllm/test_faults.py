"""A cache fault costs time, never a request, a wrong byte or a block."""

import random
import time
from unittest import mock

import pytest
from layers import BLOCK, full, mamba, sliding
from rig import SEGMENT, prompt
from support import damage, eventually
from vllm.v1.request import RequestStatus

PROMPT = prompt(300)
HYBRID = [full(), sliding(100)] * 2
IMPATIENT = {"lookup_timeout": 0.5, "transfer_timeout": 0.5}


def leases(daemon):
    return daemon.command("status")["leases"]


def damage_block(daemon, engine, request_blocks, index, rank=0, layer="model.layers.0.attn"):
    """Damages the stored copy of one block, and empties RAM by a crash."""
    page = engine.ranks[rank].pages(layer)[request_blocks[index]]
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, page.numpy().tobytes())
    daemon.start()


def store(engine):
    """Returns the first group's block table."""
    request = engine.submit(PROMPT, new_tokens=3)
    engine.run_until(lambda: request.num_output_tokens)
    table = engine.scheduler.kv_cache_manager.get_block_ids(request.request_id)[0]
    engine.drain()
    return table


def wait_for_blocks(engine):
    """Submits PROMPT behind a request that leaves it too few blocks, so it asks in every step."""
    running = engine.submit(prompt(330, seed=1), new_tokens=150)
    engine.run_until(lambda: running.num_output_tokens)
    waiting = engine.submit(PROMPT)
    engine.run_until(lambda: running.num_output_tokens == 60)
    assert waiting.status == RequestStatus.WAITING
    return running, waiting


def test_repeated_lookups_hold_one_lease_and_count_once(start_engine, daemon):
    start_engine().run(PROMPT)
    engine = start_engine(blocks=34)
    _, waiting = wait_for_blocks(engine)
    assert leases(daemon) == 1
    engine.drain()
    assert engine.evaluated(waiting) == 300 - 256
    assert daemon.command("status")["requests"] == 3
    eventually(lambda: leases(daemon) == 0)


def test_a_request_that_waits_long_renews_its_lease(start_engine, daemon, monkeypatch):
    monkeypatch.setattr("kvtier.vllm.lookups._RENEW_AFTER_SECONDS", 0.1)
    start_engine().run(PROMPT)
    engine = start_engine(IMPATIENT, blocks=34)
    _, waiting = wait_for_blocks(engine)
    time.sleep(1)
    eventually(lambda: leases(daemon) == 0)
    engine.drain()
    assert engine.evaluated(waiting) == 300 - 256


def test_an_abort_between_lookup_and_allocation_releases_the_lease(start_engine, daemon):
    start_engine().run(PROMPT)
    engine = start_engine(blocks=34)
    _, waiting = wait_for_blocks(engine)
    assert leases(daemon) == 1
    engine.core.abort_requests([waiting.request_id])
    eventually(lambda: leases(daemon) == 0, seconds=5)
    engine.drain()


def start_load_after(fault, engine):
    """The fault comes between the lookup and the load."""
    request = engine.submit(PROMPT)
    while request.status != RequestStatus.WAITING_FOR_REMOTE_KVS:
        step = engine.scheduler.schedule()
    fault()
    engine.scheduler.update_from_output(
        step, engine.core.model_executor.execute_model(step).result()
    )
    return request


def test_an_abort_during_a_load_keeps_the_blocks_until_it_ends(start_engine, daemon):
    start_engine().run(PROMPT)
    engine = start_engine()
    request = start_load_after(daemon.freeze, engine)
    engine.core.abort_requests([request.request_id])
    for _ in range(20):
        engine.step()
    assert engine.blocks_in_use() == 256 // BLOCK
    daemon.thaw()
    engine.drain()
    eventually(lambda: leases(daemon) == 0, seconds=5)


@pytest.mark.parametrize("recover", ["thaw", "kill"])
def test_a_stalled_load_is_recomputed_in_other_blocks(start_engine, daemon, recover):
    start_engine().run(PROMPT)
    engine = start_engine(IMPATIENT)
    request = start_load_after(daemon.freeze, engine)
    engine.run_until(request.is_finished)
    assert engine.evaluated(request) == 300
    engine.run_until(lambda: not engine.scheduler.connector.has_pending_block_frees())
    assert engine.blocks_in_use() == 256 // BLOCK

    # Fills every other block, and reads them all again after the daemon has woken.
    others = [engine.submit(prompt(290, seed), new_tokens=60) for seed in range(1, 6)]
    engine.run_until(lambda: others[-1].num_output_tokens)
    getattr(daemon, recover)()
    engine.drain()
    assert all(engine.evaluated(other) >= 349 for other in others)


def test_a_stalled_load_does_not_make_a_reset_fail(start_engine, daemon):
    start_engine().run(PROMPT)
    engine = start_engine(IMPATIENT)
    request = start_load_after(daemon.freeze, engine)
    assert not engine.core.reset_prefix_cache()
    engine.run_until(request.is_finished)
    engine.update_weights("v2")
    assert engine.core.reset_prefix_cache(reset_running_requests=True)
    assert engine.blocks_in_use() == 256 // BLOCK
    daemon.thaw()
    assert engine.run(PROMPT) == 300


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_requests_are_served_while_the_daemon_is_hung_or_gone(start_engine, daemon, fault, log):
    start_engine().run(PROMPT)
    engine = start_engine(IMPATIENT)
    getattr(daemon, fault)()
    requests = [engine.submit([*PROMPT[:200], seed, *prompt(99)]) for seed in range(12)]
    started = time.monotonic()
    engine.drain()
    assert time.monotonic() - started < 5
    assert engine.evaluated(requests[0]) == 300
    assert all(engine.evaluated(request) for request in requests)
    assert log.text.count("a lookup failed") == 1


def test_an_engine_starts_without_the_daemon_and_finds_it_later(start_engine, daemon, log):
    start_engine().run(PROMPT)
    daemon.command("flush")
    daemon.kill()
    engine = start_engine()
    assert "every lookup misses until kvtierd is there" in log.text
    assert engine.run(prompt(300, seed=1)) == 300
    daemon.start()
    assert engine.run(PROMPT) == 300 - 256


def test_a_running_engine_hits_from_the_ssd_after_the_daemon_is_killed(start_engine, daemon):
    engine = start_engine(enable_prefix_caching=False)
    engine.run(PROMPT)
    daemon.command("flush")
    daemon.start()
    assert engine.run(PROMPT) == 300 - 256


def test_a_lease_lost_before_its_load_leads_to_recomputation(start_engine, daemon):
    start_engine().run(PROMPT)
    engine = start_engine(blocks=34)
    _, waiting = wait_for_blocks(engine)
    daemon.start()
    engine.drain()
    assert engine.evaluated(waiting) == 300


@pytest.mark.parametrize(("tensor", "rank"), [(1, 0), (2, 1)])
def test_a_damaged_segment_is_recomputed_and_stored_again(start_engine, daemon, tensor, rank, log):
    first = start_engine(tensor_parallel_size=tensor)
    damage_block(daemon, first, store(first), 128 // BLOCK, rank)
    assert start_engine(tensor_parallel_size=tensor).run(PROMPT, new_tokens=5) == 304 - 128
    assert "a load failed, which costs only time: damaged" in log.text
    assert start_engine(tensor_parallel_size=tensor).run(PROMPT) == 300 - 256


@pytest.mark.parametrize("layers", [HYBRID, [full(), mamba()] * 2], ids=["window", "recurrent"])
def test_a_failed_load_of_a_hybrid_model_is_recomputed_in_full(start_engine, daemon, layers):
    def start():
        return start_engine({"tokens_per_segment": BLOCK}, layers=layers)

    first = start()
    damage_block(daemon, first, store(first), 128 // BLOCK)
    assert start().run(PROMPT) == 300
    assert start().run(PROMPT) == 300 - 288


def test_a_failed_load_of_a_lone_window_group_is_recomputed_in_full(start_engine, daemon):
    """vLLM would resume at the first invalid block, without the window before it."""
    start_engine(layers=[sliding(100)] * 4).run(PROMPT)
    engine = start_engine(layers=[sliding(100)] * 4)
    request = start_load_after(daemon.start, engine)
    engine.drain()
    assert engine.evaluated(request) == 300


def test_a_failed_load_does_not_hold_up_the_requests_whose_blocks_it_needs(start_engine, daemon):
    """Its load needed only the last window. To compute, it needs more blocks than are free."""
    options = {"layers": HYBRID, "blocks": 50, "max_model_len": 320, "max_num_batched_tokens": 320}
    first, short = start_engine(**options), prompt(130, seed=1)
    table = store(first)
    first.run(short)
    damage_block(daemon, first, table, 0)
    engine = start_engine(**options)
    requests, steps = [], []
    for tokens in (PROMPT, short):
        requests.append(engine.submit(tokens))
        while requests[-1].status != RequestStatus.WAITING_FOR_REMOTE_KVS:
            steps.append(engine.scheduler.schedule())
    for step in steps:
        output = engine.core.model_executor.execute_model(step).result()
        engine.scheduler.update_from_output(step, output)
    while len(engine.scheduler.finished_recving_kv_req_ids) < 2:
        with mock.patch.object(engine.scheduler, "max_num_active_reqs", 0):  # Starts neither.
            engine.step()
    engine.drain()
    assert list(map(engine.evaluated, requests)) == [300, 130 - 128]


def test_a_hit_shrinks_to_what_every_group_has(start_engine, daemon):
    first = start_engine(layers=HYBRID)
    first.ranks[0].connector.wait_for_save = without_last_window(first.ranks[0].connector)
    first.run(PROMPT)
    assert start_engine(layers=HYBRID).run(PROMPT) == 300 - 192


def without_last_window(connector):
    save = connector.wait_for_save

    def save_less():
        for job in connector._get_connector_metadata().saves:
            job.segments[:] = [each for each in job.segments if each[:2] != (3, 1)]
        save()

    return save_less


def test_a_load_without_a_spare_block_is_recomputed(start_engine, log):
    start_engine().run(PROMPT)
    engine = start_engine()
    engine.run(PROMPT[: BLOCK + 1])
    pool, allocate = engine.scheduler.kv_cache_manager.block_pool, engine.scheduler.connector
    note = allocate.update_state_after_alloc

    def note_with_a_full_pool(*arguments):
        taken = pool.get_new_blocks(pool.get_num_free_blocks())
        note(*arguments)
        pool.free_blocks(taken)

    allocate.update_state_after_alloc = note_with_a_full_pool
    assert engine.run(PROMPT) == 300 - BLOCK
    assert "no spare block" in log.text


def test_a_stalled_save_never_stores_blocks_that_were_reused(start_engine, daemon):
    engine = start_engine(IMPATIENT, blocks=34, max_num_batched_tokens=64)
    request = engine.submit(PROMPT)
    engine.run_until(lambda: request.num_computed_tokens)
    daemon.freeze()
    other = engine.submit(prompt(500, seed=1))
    engine.drain()
    assert engine.evaluated(other) >= 500
    daemon.thaw()
    eventually(lambda: daemon.command("status")["holds"] == 0)
    assert start_engine().run(PROMPT) in (300, 300 - 64)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_preempted_request_resumes_from_what_it_saved(start_engine, overlap):
    engine = start_engine(blocks=34, enable_prefix_caching=False, overlap=overlap)
    first = engine.submit(prompt(200, seed=1), new_tokens=200)
    engine.run_until(lambda: first.num_computed_tokens)  # Lookups can end in any order.
    second = engine.submit(prompt(200, seed=2), new_tokens=200)
    engine.drain()
    assert (first.num_preemptions, second.num_preemptions) == (0, 1)
    assert 399 <= engine.evaluated(second) <= 399 + SEGMENT


@pytest.mark.parametrize("layers", [[full()] * 4, HYBRID], ids=["full", "window"])
def test_random_traffic_with_aborts_and_restarts_reads_no_wrong_byte(start_engine, daemon, layers):
    daemon.start("--policy", "lru", "--ram", "1MiB", "--ssd", "64MiB")
    engine = start_engine(IMPATIENT, layers=layers, blocks=70, overlap=True, tensor_parallel_size=2)
    chance, requests, aborted = random.Random(1), [], set()
    for turn in range(90):
        head = prompt(chance.randrange(100, 400), seed=chance.randrange(6))
        requests.append(engine.submit(head + prompt(20, 100 + turn), chance.randrange(1, 40)))
        for _ in range(chance.randrange(12)):
            engine.step()
        if chance.random() < 0.2 and not (victim := chance.choice(requests[-4:])).is_finished():
            engine.core.abort_requests([victim.request_id])
            aborted.add(victim)
        if turn % 30 == 15:
            daemon.start()
    engine.drain()
    assert all(engine.evaluated(request) for request in requests if request not in aborted)
    assert daemon.command("status")["restored_tokens"] > 0
    eventually(lambda: leases(daemon) == 0, seconds=5)


def test_sleep_unmaps_the_cache_and_waking_maps_it_again(start_engine, daemon):
    engine = start_engine()
    engine.run(PROMPT)
    engine.core.sleep(reset_connector=False)
    assert daemon.command("status")["regions"] == 0
    engine.core.wake_up()
    assert engine.run(PROMPT) == 300 - 256


def test_shutdown_finishes_the_last_saves_and_leaves_nothing_held(start_engine, daemon):
    engine = start_engine()
    engine.run_until(engine.submit(PROMPT).is_finished)
    engine.close()
    eventually(lambda: daemon.command("status")["workers"] == 0, seconds=5)
    assert start_engine().run(PROMPT) == 300 - 256
