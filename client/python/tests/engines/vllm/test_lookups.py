"""Lookups start before the step that needs them, and a step waits for a slow daemon only once."""

import subprocess
import sys
import threading
from unittest import mock

import pytest
import vllm
from rig import prompt
from support import BIN_DIR, ROOT, eventually
from test_identity import write_adapter
from vllm.v1.request import RequestStatus

from kvtier import Client
from kvtier.vllm import lookups

PROMPT = prompt(300)
COLD, HIT = 300, 300 - 256


def counted(daemon):
    return daemon.command("status")["requests"]


def burst(engine, count):
    """Two of these prompts fill a step."""
    return [engine.submit(prompt(96, seed)) for seed in range(1, count + 1)]


@pytest.fixture
def started():
    """Each lookup that has started."""
    made, start = [], lookups.Lookups.start

    def record(self, question):
        made.append(start(self, question))
        return made[-1]

    with mock.patch.object(lookups.Lookups, "start", record):
        yield made


def await_answers(started):
    eventually(lambda: all(lookup.is_done for lookup in started))


def test_each_step_finds_its_answers_ready_and_each_request_counts_once(
    start_engine, daemon, started, monkeypatch
):
    monkeypatch.setattr(lookups, "_WAIT_SECONDS_PER_STEP", 0)
    engine = start_engine()
    requests = burst(engine, 12)
    for served in range(2, 13, 2):
        assert len(started) == served
        await_answers(started)
        engine.step()
        assert sum(request.is_finished() for request in requests) == served
    engine.drain()
    assert counted(daemon) == 12


def test_a_lone_request_starts_its_load_in_its_first_step(start_engine, monkeypatch):
    monkeypatch.setattr(lookups, "_WAIT_SECONDS_PER_STEP", 60)
    start_engine().run(PROMPT)
    engine = start_engine()
    request = engine.submit(PROMPT)
    engine.step()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.drain()
    assert engine.evaluated(request) == HIT


def test_a_prompt_shorter_than_a_segment_needs_no_lookup(start_engine, daemon, started):
    engine = start_engine()
    daemon.freeze()
    request = engine.submit(prompt(20))
    engine.step()
    daemon.thaw()
    assert request.is_finished()
    assert not started


def test_an_early_lookup_leaves_out_what_vllm_has(start_engine, started):
    engine = start_engine()
    engine.run(PROMPT[:150])
    assert engine.run(PROMPT) == 300 - 144
    assert [lookup.have for lookup in started] == [0, 2]


def test_nothing_is_looked_up_while_no_request_can_start(start_engine, started):
    engine = start_engine()
    running = [engine.submit(prompt(10, seed), new_tokens=20) for seed in range(8)]
    waiting = engine.submit(PROMPT)
    engine.run_until(lambda: running[0].num_output_tokens == 19)
    assert not started
    engine.drain()
    assert engine.evaluated(waiting) == COLD


def test_an_abort_before_the_first_step_releases_the_lease(start_engine, daemon):
    start_engine().run(PROMPT)
    engine = start_engine()
    request = engine.submit(PROMPT)
    eventually(lambda: daemon.command("status")["leases"] == 1)
    engine.core.abort_requests([request.request_id])
    eventually(lambda: daemon.command("status")["leases"] == 0)


def test_an_early_answer_does_not_outlast_an_update_of_the_weights(start_engine, started):
    start_engine().run(PROMPT)
    engine, sibling = start_engine(), start_engine()
    engine.weights = "v2"  # What the request will be computed with.
    request = engine.submit(PROMPT)
    await_answers(started)
    assert started[-1].answer.lease.is_hit
    for each in (engine, sibling):
        each.update_weights("v2")
    engine.drain()
    assert engine.evaluated(request) == COLD
    assert sibling.run(PROMPT) == HIT


def test_an_adapter_that_may_have_changed_since_the_arrival_misses(start_engine, started, tmp_path):
    lora = write_adapter(tmp_path / "adapter")
    start_engine().run(PROMPT, lora_request=lora)
    engine = start_engine()
    request = engine.submit(PROMPT, lora_request=lora)
    await_answers(started)
    engine.core.collective_rpc(lambda worker: None)
    engine.drain()
    assert engine.evaluated(request) == COLD


@pytest.fixture
def stall():
    """Lookups get no answer until it is set."""
    go_on, acquire = threading.Event(), Client.acquire

    def acquire_later(*arguments, **options):
        go_on.wait()
        return acquire(*arguments, **options)

    with mock.patch.object(Client, "acquire", acquire_later):
        yield go_on
        go_on.set()


def test_a_step_waits_once_and_does_not_look_up_the_whole_queue(
    start_engine, daemon, started, stall
):
    engine = start_engine({"lookup_timeout": 300})
    requests = burst(engine, 30)
    for lookup in started:
        lookup.running = mock.Mock(wraps=lookup.running)
    engine.step()
    assert [lookup.running.acquire.call_count for lookup in started] == [1, 0]
    stall.set()
    engine.drain()
    assert [engine.evaluated(request) for request in requests] == [96] * 30
    assert counted(daemon) == 30


def test_behind_a_stalled_daemon_the_whole_queue_times_out_together(
    start_engine, started, stall, monkeypatch
):
    monkeypatch.setattr(lookups, "_STALL_SHARE_OF_TIMEOUT", 0)
    monkeypatch.setattr(lookups, "_RENEW_AFTER_SECONDS", 3600)  # Backdating must not renew them.
    engine = start_engine({"lookup_timeout": 300})
    requests = burst(engine, 30)
    engine.step()
    assert len(started) == 30
    for lookup in started:
        lookup.started -= 300
    engine.run_until(lambda: all(request.is_finished() for request in requests))
    assert len(started) == 30


@pytest.mark.parametrize(("misses", "threads"), [(30, 30), (100, 64)])
def test_a_hit_passes_the_misses_that_a_shared_store_holds_up(
    start_engine, started, monkeypatch, misses, threads
):
    """With the larger number, the misses have taken every thread."""
    start_engine().run(PROMPT)
    started.clear()
    go_on, held_up, acquire = threading.Event(), [], Client.acquire

    def acquire_misses_later(client, space, keys, **options):
        if client.probe(space, keys, timeout=60).length < len(keys):
            held_up.append(keys)
            go_on.wait()
        return acquire(client, space, keys, **options)

    monkeypatch.setattr(Client, "acquire", acquire_misses_later)
    engine = start_engine({"lookup_timeout": 300})
    requests, hit = burst(engine, misses), engine.submit(PROMPT)
    try:
        for _ in range(3):
            engine.step()
        assert len(started) == misses + 1
        engine.run_until(hit.is_finished, seconds=60)
        eventually(lambda: len(held_up) == threads)
        assert engine.evaluated(hit) == HIT
    finally:
        go_on.set()
    engine.drain()
    assert [engine.evaluated(request) for request in requests] == [96] * misses


def test_a_lookup_that_raises_is_a_miss(start_engine, log):
    with mock.patch.object(Client, "acquire", side_effect=RuntimeError("secret")):
        assert start_engine().run(PROMPT) == COLD
    assert "a lookup failed, which costs only time: RuntimeError" in log.text
    assert "secret" not in log.text


@pytest.mark.skipif(vllm.__version__.startswith("0.34"), reason="the benchmark needs vLLM 0.35")
def test_the_schedulers_benchmark_runs():
    script = ROOT / "client/python/bench/vllm_scheduler.py"
    options = ["--requests=16", "--rounds=1", "--forward-ms=0", f"--bin-dir={BIN_DIR}"]
    output = subprocess.check_output([sys.executable, script, *options], text=True)
    assert "added by kvtier" in output
