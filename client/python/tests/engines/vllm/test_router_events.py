"""A router's answers equal the daemon's. tools/test-routers also asks Dynamo's indexer."""

import contextlib
import itertools
import os
import queue
import random
import tempfile
import threading
import time
from unittest import mock

import pytest
from layers import full, sliding
from rig import SEGMENT, prompt
from routers import DYNAMOS_SALT, Dynamo, StrictRouter
from support import eventually
from test_identity import write_adapter
from test_media import CAT, DOG, image_of
from vllm.config import KVEventsConfig
from vllm.logging_utils.dump_input import prepare_object_to_dump
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequestType

from kvtier import Client, Reset, Tier, WatchUpdate
from kvtier.vllm import adapters, router_events
from kvtier.vllm.keys import RequestKeys

NOTES = ("--keep-notes", "on")
PROMPT = prompt(300)
FORK = PROMPT[:100] + prompt(200, seed=1)  # It parts from PROMPT in the middle of a segment.


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--ssd", "256MiB", *NOTES)


@pytest.fixture(scope="module")
def dynamo(tmp_path_factory):
    if not (python := os.environ.get("KVTIER_DYNAMO_PYTHON")):
        yield None
        return
    with (
        (tmp_path_factory.mktemp("dynamo") / "log").open("w") as log,
        contextlib.closing(Dynamo(python, log)) as indexer,
    ):
        indexer.await_start()
        yield indexer


class Routed:
    """An engine, and the routers that follow it."""

    def __init__(self, engine, dynamo, model, client):
        self.engine, self.run, self.router = engine, engine.run, StrictRouter(engine)
        self._dynamo, self._model, self._client = dynamo, model, client
        self.side = engine.scheduler.connector._scheduler

    def probe(self, tokens, **fields):
        side, request = self.side, self.engine.request(tokens, **fields)
        keys = RequestKeys(request, side._geometry, side._watch.adapters, side._media)
        keys.read_inputs()
        space = self._client.open(side._space.spec)
        return self._client.probe(space, keys.first(len(tokens) // SEGMENT))

    def matches(self, tokens, lora_request=None, cache_salt=None):
        query = tokens, lora_request and lora_request.lora_name, cache_salt
        yield self.router.match(*query)
        if self._dynamo:
            self._dynamo.nudge(self.engine)
            yield self._dynamo.match(self.engine, self._model, *query)

    def await_match(self, tokens, is_right, **fields):
        """The engine steps only if it asks to, as an idle one does."""
        deadline = time.monotonic() + 20
        while True:
            self.engine.drain()
            matches = list(self.matches(tokens, **fields))
            if all(is_right(*match) for match in matches):
                return
            assert time.monotonic() < deadline, (matches, self.probe(tokens, **fields))
            time.sleep(0.01)

    def agree(self, tokens, **fields):
        """Waits until the routers find what Probe does, and as much of it in RAM. Returns that."""
        hits = []

        def is_right(gpu, cpu, total):
            hits.append(hit := self.probe(tokens, **fields))
            in_ram = sum(
                run.positions for run in itertools.takewhile(lambda r: r[0] == Tier.RAM, hit.tiers)
            )
            if gpu:
                return total // SEGMENT == max(hit.length, gpu // SEGMENT)
            return (cpu // SEGMENT, total // SEGMENT) == (in_ram, hit.length)

        self.await_match(tokens, is_right, **fields)
        return hits[-1].length

    def finds(self, tokens, expected, **fields):
        self.await_match(tokens, lambda gpu, cpu, total: total == expected, **fields)

    def ours(self, kind="BlockStored"):
        return [e for e in self.router.events if e["type"] == kind and e["medium"] != "GPU"]


@pytest.fixture
def start_routed(start_engine, daemon, dynamo, request):
    """vLLM's own prefix cache is off unless asked for, so that it hides nothing."""
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as sockets, Client(daemon.runtime_dir) as client:

        def start(keep_tokens=True, follow=True, **options):
            address = f"ipc://{sockets}/{next(numbers)}"
            events = KVEventsConfig(
                enable_kv_cache_events=True, endpoint=address, replay_endpoint=f"{address}-replay"
            )
            options = {"enable_prefix_caching": False, "kv_events_config": events, **options}
            engine = start_engine({"keep_tokens": keep_tokens}, **options)
            if dynamo and follow:
                dynamo.follow(engine, request.node.name)
            return Routed(engine, dynamo, request.node.name, client)

        yield start


def restart(daemon, *flags):
    daemon.command("flush")
    daemon.start(*flags)


def test_stores_evictions_and_restarts_of_engine_and_daemon(start_routed, daemon):
    """RAM has room for about 30 segments and the SSD for about 100, of the 170 that are stored."""
    daemon.start("--policy", "lru", "--ram", "2MiB", "--ssd", "8MiB", *NOTES)
    layers, generator = [full(head_size=32)] * 4, random.Random(1)
    prompts, lengths = [PROMPT], set()

    def serve(routed, count):
        for _ in range(count):
            head = generator.choice(prompts)[: generator.choice([0, 0, 64, 100, 200])]
            prompts.append(head + prompt(400 - len(head), seed=len(prompts) + 1))
            routed.run(prompts[-1])
            routed.run(generator.choice(prompts))

    def check(routed):
        daemon.command("flush")
        found = [routed.agree(each) for each in prompts]
        assert max(found) == 6
        lengths.update(found)

    first = start_routed(layers=layers)
    serve(first, 12)
    check(first)
    restart(daemon)
    check(first)
    serve(first, 12)
    check(first)

    second = start_routed(layers=layers)
    check(second)
    serve(second, 12)
    check(second)
    check(first)  # An idle engine follows what another stores.
    restart(daemon)
    check(start_routed(layers=layers))
    assert {event["medium"] for event in first.ours("BlockRemoved")} == {"CPU", "STORAGE"}
    assert len(lengths) > 2


def test_a_block_that_two_segments_share_stays_until_both_have_gone(start_routed, daemon):
    routed = start_routed()
    routed.run(PROMPT)
    routed.run(FORK)
    restart(daemon)  # A prune leaves what RAM has.
    assert (routed.agree(PROMPT), routed.agree(FORK)) == (4, 4)
    routed.finds(PROMPT[:100] + prompt(200, seed=2), 96)
    (ssd,) = (tier for tier in daemon.command("status")["tiers"] if tier["name"] == "ssd")
    daemon.command("prune", "--to", f"{ssd['used_bytes'] * 4 // 7}B", "--yes")
    assert {routed.agree(PROMPT), routed.agree(FORK)} == {1, 4}


def test_a_tail_in_ram_is_found_behind_a_head_on_the_ssd(start_routed, daemon):
    """The tail is published by a worker that does not read the head, and is not written."""
    routed = start_routed()
    routed.run(PROMPT)
    assert routed.agree(PROMPT) == 4
    routers = routed.side._routers
    with Client(daemon.runtime_dir) as client:
        positions = next(iter(client.watch(client.open(routed.side._space.spec)))).positions
    routers._stop_watching()
    placed = [
        each._replace(in_ram=index >= 2, on_ssd=index < 2) for index, each in enumerate(positions)
    ]
    routers._announcements.apply(WatchUpdate(Reset.START, tuple(placed[::-1]), True))
    routed.await_match(PROMPT, lambda *match: match == (0, 0, 256))


def test_the_events_describe_blocks_as_vllms_own_do(start_routed, tmp_path):
    lora = write_adapter(tmp_path / "adapter")
    routed = start_routed(enable_prefix_caching=True)
    routed.run(PROMPT, lora_request=lora, cache_salt="a salt", mm_features=[image_of("id", CAT)])

    def blocks(medium):
        return {
            block: (
                ([event["parent_block_hash"], *event["block_hashes"]])[at],
                event["token_ids"][16 * at : 16 * at + 16],
                event["extra_keys"][at],
                *map(event.get, ("lora_name", "block_size", "group_idx", "kv_cache_spec_kind")),
            )
            for event in routed.router.events
            if event.get("medium") == medium
            for at, block in enumerate(event["block_hashes"])
        }

    routed.engine.run_until(lambda: len(blocks("CPU")) == 16, seconds=20)
    assert blocks("CPU") == dict(itertools.islice(blocks("GPU").items(), 16))


def test_a_salted_prompt_is_found_only_with_its_salt(start_routed):
    own, other = f"{DYNAMOS_SALT}a", f"{DYNAMOS_SALT}b"
    routed = start_routed(enable_prefix_caching=True, blocks=34)
    routed.run(PROMPT[:140], cache_salt=own)
    assert routed.agree(PROMPT, cache_salt=own) == 2
    routed.run(prompt(510, seed=1))
    routed.run(prompt(510, seed=2))  # vLLM has evicted the head before its children are stored.
    assert routed.router.match(PROMPT, salt=own).gpu == 0
    start_routed().run(PROMPT, cache_salt=own)
    for each in (routed, start_routed()):
        assert [each.agree(PROMPT, cache_salt=salt) for salt in (own, other, None)] == [4, 0, 0]


def test_an_adapters_kv_is_announced_only_while_the_engine_has_the_same_files(
    start_routed, tmp_path
):
    lora = write_adapter(tmp_path / "adapter")
    start_routed().run(PROMPT, lora_request=lora)
    start_routed().run(FORK)

    same = start_routed()
    same.finds(FORK, 256)
    same.finds(PROMPT, 0, lora_request=lora)
    same.engine.core.add_lora(lora)
    assert same.agree(PROMPT, lora_request=lora) == 4
    same.engine.core.collective_rpc(lambda worker: None)
    assert (same.agree(PROMPT, lora_request=lora), same.agree(FORK)) == (0, 4)

    write_adapter(tmp_path / "adapter", "two")
    retrained = start_routed()
    retrained.engine.core.add_lora(lora)
    assert (retrained.agree(FORK), retrained.agree(PROMPT, lora_request=lora)) == (4, 0)
    retrained.run(PROMPT[:140], lora_request=lora)
    assert retrained.agree(PROMPT, lora_request=lora) == 2


def test_an_adapters_kv_is_announced_only_under_a_name_that_stands_for_it(start_routed, tmp_path):
    paths = [write_adapter(tmp_path / each, each).lora_path for each in ("v1", "v2")]
    old, new = LoRARequest("sql", 1, paths[0]), LoRARequest("sql", 2, paths[1])
    foreign = LoRARequest("chat", 1, paths[0])
    first = start_routed(follow=False)
    for tokens, lora in ((PROMPT, old), (PROMPT[:140], new), (PROMPT, foreign)):
        first.run(tokens, lora_request=lora)

    routed = start_routed()
    routed.engine.core.add_lora(old)
    routed.finds(PROMPT, 256, lora_request=old)
    routed.finds(PROMPT, 0, lora_request=foreign)
    for lora, expected in ((new, 128), (old, 256), (LoRARequest("sql", 3, "/no/adapter"), 0)):
        routed.engine.core.add_lora(lora)
        routed.finds(PROMPT, expected, lora_request=lora)


def test_steps_go_on_while_an_adapters_files_are_read(start_routed, tmp_path, monkeypatch):
    lora = write_adapter(tmp_path / "adapter")
    start_routed().run(PROMPT, lora_request=lora)
    routed, go_on, readers, digest = start_routed(), threading.Event(), [], adapters.digest_files

    def digest_later(path):
        readers.append(threading.current_thread())
        assert readers[-1] is not threading.main_thread() and go_on.wait(60)
        return digest(path)

    monkeypatch.setattr(adapters, "digest_files", digest_later)
    routed.engine.core.add_lora(lora)
    routed.engine.run_until(lambda: readers, seconds=20)
    routed.finds(PROMPT, 0, lora_request=lora)
    routed.side._routers._watch.close()  # So that no news of the daemon wakes the engine.
    routed.engine.core.input_queue = inputs = queue.Queue()
    go_on.set()
    assert inputs.get(timeout=20) == (EngineCoreRequestType.WAKEUP, None)
    routed.finds(PROMPT, 256, lora_request=lora)
    assert len(readers) == 1


def test_one_media_id_with_two_contents_is_announced_once(start_routed, daemon):
    for pixels in (CAT, DOG):
        start_routed().run(PROMPT, mm_features=[image_of("id", pixels)])
    restart(daemon)
    routed = start_routed()
    assert routed.probe(PROMPT, mm_features=[image_of("id", DOG)]).length == 4
    announcements = routed.side._routers._announcements
    routed.engine.run_until(lambda: len(announcements._positions) == 7, seconds=20)
    routed.engine.drain()
    assert sum(len(event["block_hashes"]) for event in routed.ours()) == 16


def test_a_hybrid_model_announces_its_full_attention(start_routed):
    routed = start_routed(layers=[sliding(40), full()] * 2)
    routed.run(PROMPT)
    assert routed.agree(PROMPT) == 4
    kinds = routed.engine.scheduler.kv_cache_manager.kv_cache_event_metadata
    assert {kinds[event["group_idx"]][0] for event in routed.ours()} == {"full_attention"}


def test_all_is_announced_again_after_a_reset_of_vllms_own_cache(start_routed):
    routed = start_routed(enable_prefix_caching=True)
    routed.run(PROMPT)
    routed.await_match(PROMPT, lambda *match: match == (288, 288, 288))
    assert routed.engine.core.reset_prefix_cache()
    routed.run(prompt(10))
    routed.await_match(PROMPT, lambda *match: match == (0, 256, 256))
    assert [event["type"] for event in routed.router.events].count("AllBlocksCleared") == 2
    assert routed.router.events[0]["type"] == "AllBlocksCleared"


def test_new_weights_withdraw_the_old_kv_until_they_are_back(start_routed):
    routed = start_routed()
    routed.run(PROMPT)
    assert routed.agree(PROMPT) == 4
    routed.engine.update_weights("v2")
    routed.run(FORK)
    assert (routed.agree(PROMPT), routed.agree(FORK)) == (1, 4)
    routed.engine.update_weights("v1")
    routed.run(prompt(10))
    assert (routed.agree(PROMPT), routed.agree(FORK)) == (4, 1)


@pytest.mark.parametrize("end", ["kill", "clear", "invalidate"])
def test_all_is_withdrawn_when_the_daemon_loses_it(start_routed, daemon, model_dir, end):
    routed = start_routed()
    routed.run(PROMPT)
    assert routed.agree(PROMPT) == 4
    if end == "kill":
        daemon.kill()
    else:
        daemon.command(end, *[str(model_dir)] * (end == "invalidate"), "--yes")
    routed.finds(PROMPT, 0)


def test_a_loss_is_worked_off_step_by_step(start_routed, monkeypatch):
    """The first engine keeps no notes, so half of the segments were never announced."""
    start_routed(keep_tokens=False).run(prompt(300, seed=1))
    routed = start_routed()
    routed.run(PROMPT)
    assert routed.agree(PROMPT) == 4
    monkeypatch.setattr(router_events, "_POSITIONS_PER_STEP", 3)
    routers, left = routed.side._routers, []
    routers._stop_watching()
    while routers.want_a_step():
        left.append(len(routers._announcements._positions))
        routed.engine.step()
    assert left == [8, 5, 2]
    routed.finds(PROMPT, 0)


def test_an_idle_engine_with_an_empty_cache_has_routers_forget_its_previous_run(start_routed):
    routed = start_routed()
    routed.engine.drain()
    assert [event["type"] for event in routed.router.events] == ["AllBlocksCleared"]


def test_the_dump_of_a_failed_step_has_no_key_or_note(start_routed):
    engine = start_routed().engine
    with mock.patch.object(
        engine.scheduler, "update_from_output", wraps=engine.scheduler.update_from_output
    ) as update:
        engine.run(PROMPT[:100], cache_salt="a salt")
    steps = [call.args[0] for call in update.call_args_list]
    (step,) = (each for each in steps if each.kv_connector_metadata.saves)
    assert b"a salt" in step.kv_connector_metadata.saves[0].notes[0]
    for dump in (prepare_object_to_dump(step), repr(step)):
        assert "kv_connector_metadata=StepJobs(loads=0, saves=1)" in dump


def test_a_daemon_that_goes_during_a_request_is_not_blamed_for_its_flags(start_routed, daemon, log):
    routed = start_routed()
    request = routed.engine.submit(PROMPT[:70], new_tokens=70)
    routed.engine.run_until(lambda: request.num_output_tokens)
    daemon.kill()
    eventually(lambda: not routed.side._client.max_note_bytes)
    routed.engine.drain()
    assert routed.engine.evaluated(request) == 139
    assert "--keep-notes" not in log.text


def test_after_an_overflow_routers_hear_only_the_difference(start_routed, daemon):
    routed = start_routed()
    routed.run(PROMPT)
    daemon.command("flush")
    assert routed.agree(PROMPT) == 4
    with Client(daemon.runtime_dir) as client:
        positions = next(iter(client.watch(client.open(routed.side._space.spec)))).positions
    routed.engine.run_until(lambda: len(routed.ours()) == 8, seconds=20)
    routed.router.events.clear()
    with routed.side._routers._lock:
        routed.side._routers._announcements.apply(WatchUpdate(Reset.OVERFLOW, positions[:1]))
    routed.engine.drain()
    with routed.side._routers._lock:
        routed.side._routers._announcements.apply(WatchUpdate(Reset.NONE, positions[1:3], True))
    routed.finds(PROMPT, 192)
    assert [event["type"] for event in routed.router.events] == ["BlockRemoved"] * 2


@pytest.mark.parametrize("missing", ["keep_tokens", "--keep-notes"])
def test_without_notes_an_engine_announces_what_it_has_seen(start_routed, daemon, log, missing):
    if missing == "--keep-notes":
        daemon.start("--policy", "lru", "--ram", "64MiB", "--ssd", "256MiB")
    first = start_routed(keep_tokens=missing != "keep_tokens")
    first.run(PROMPT)
    assert first.agree(PROMPT) == 4
    restart(daemon)
    assert first.agree(PROMPT) == 4
    assert ("start kvtierd with --keep-notes" in log.text) == (missing == "--keep-notes")

    second = start_routed(keep_tokens=missing != "keep_tokens")
    eventually(lambda: len(second.side._routers._announcements._positions) == 4)
    second.finds(PROMPT, 0)
    assert second.run(PROMPT) == 300 - 256
    assert second.agree(PROMPT) == 4


def test_a_hit_adds_the_notes_that_were_missing(start_routed, start_engine):
    start_engine().run(PROMPT)
    routed = start_routed()
    eventually(lambda: len(routed.side._routers._announcements._positions) == 4)
    assert routed.run(PROMPT) == 300 - 256
    assert start_routed().agree(PROMPT) == 4


def test_a_note_of_another_program_is_ignored(start_routed, start_engine):
    with mock.patch("kvtier.vllm.notes.NoteFormat.write", return_value=b"\x93\x01junk"):
        start_engine({"keep_tokens": True}).run(PROMPT)
    routed = start_routed()
    eventually(lambda: len(routed.side._routers._announcements._positions) == 4)
    routed.finds(PROMPT, 0)
    routed.run(PROMPT)
    assert routed.agree(PROMPT) == 4


def test_news_wakes_an_idle_engine_and_waits_for_a_paused_one(start_routed, start_engine):
    routed = start_routed()
    core = routed.engine.core
    core.input_queue = queue.Queue()  # As in the engine's own process.
    core.pause_scheduler(clear_cache=False)
    start_engine({"keep_tokens": True}).run(PROMPT)
    assert core.input_queue.get(timeout=20) == (EngineCoreRequestType.WAKEUP, None)
    eventually(lambda: routed.side._routers._announcements.are_behind)
    assert not routed.engine.scheduler.has_requests()
    core.resume_scheduler()
    assert routed.agree(PROMPT) == 4


def test_a_router_that_comes_late_catches_up_at_the_next_request(start_routed, dynamo, request):
    if not dynamo:
        pytest.skip("only Dynamo's indexer asks for a replay")
    start_routed().run(PROMPT)
    routed, seeds = start_routed(follow=False), itertools.count(2)
    routed.engine.run_until(lambda: routed.router.match(PROMPT).total == 256, seconds=20)
    dynamo.follow(routed.engine, request.node.name)

    def is_known():
        routed.run(prompt(70, next(seeds)))
        return dynamo.match(routed.engine, request.node.name, PROMPT)[2] == 256

    eventually(is_known)
