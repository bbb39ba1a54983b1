"""A fault of the daemon costs time and never changes an answer; nor does the way a request ends."""

import pickle
import subprocess
import sys
import threading
import weakref

import llama_cpp
import numpy as np
import pytest
from llama_rig import STEP, answer, load, prompt_of
from support import damage, eventually

import kvtier
import kvtier.llama_cpp
from kvtier._engines.hooks import wrapped

PROMPT = prompt_of(1000)
HASTY = {"lookup_timeout": 1, "transfer_timeout": 1}


@pytest.fixture
def expected(model):
    return answer(load(model), PROMPT)


@pytest.fixture(autouse=True)
def small_transfers(monkeypatch):
    """Three segments each, so that a fault can come between two of a request's."""
    monkeypatch.setattr("kvtier.llama_cpp._link._BATCH_BYTES", 200_000)


def before_call(number, name, action):
    calls = []

    def around(method, *arguments, **options):
        calls.append(name)
        if len(calls) == number:
            action()
        return method(*arguments, **options)

    return wrapped(kvtier.Client, name, around)


@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize(
    ("call", "number", "restored"),
    [
        ("acquire", 1, 0),
        ("restore", 1, 0),
        ("restore", 2, 3),
        ("probe", 1, 8),
        ("register_paged", 1, 8),
        ("publish", 2, 8),
    ],
)
def test_a_daemon_that_dies_or_hangs_in_a_request_changes_no_answer(
    attached, serve, daemon, expected, fault, call, number, restored
):
    serve(PROMPT[: 8 * STEP])
    llm, cache = attached(settings=HASTY)
    with before_call(number, call, getattr(daemon, fault)):
        assert answer(llm, PROMPT) == expected
        eventually(lambda: cache.usage.reasons)
    assert cache.usage.restored_tokens == restored * STEP and len(cache.usage.reasons) == 1
    daemon.kill()


def test_a_daemon_killed_between_tokens_changes_no_answer(attached, daemon, expected):
    llm, cache = attached()
    assert answer(llm, PROMPT, after_token=lambda _: daemon.kill()) == expected
    assert cache.usage.reasons


def test_without_a_daemon_requests_are_computed_until_one_appears(
    attached, daemon, expected, caplog
):
    daemon.kill()
    llm, cache = attached()
    assert answer(llm, PROMPT) == expected
    assert cache.usage.reasons and caplog.text.count("kvtier gives misses") == 1
    daemon.start()

    def publishes():
        llm.reset()
        answer(llm, PROMPT[:200])
        cache.flush()
        return cache.usage.published_tokens == 3 * STEP

    eventually(publishes)


@pytest.mark.parametrize("command", [("clear", "--yes"), ("invalidate", "-y", "random llama")])
def test_caching_goes_on_after_an_operator_drops_the_kv(attached, daemon, expected, command):
    llm, cache = attached()
    for turn in range(4):
        llm.reset()
        assert answer(llm, PROMPT) == expected
        cache.flush()
        if turn == 0:
            daemon.command(*command)
        if turn != 2:
            assert bool(cache.usage.restored_tokens) == (turn == 3)


def test_a_damaged_segment_shortens_the_hit_and_is_stored_again(attached, serve, daemon, expected):
    llm, cache = attached()
    answer(llm, PROMPT)
    fifth = np.zeros((1, cache._context._memory.segment_bytes), np.uint8)
    cache._context._memory.export(range(4, 5), fifth)
    llm.close()
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, fifth[0, 20_000:21_000].tobytes())
    daemon.start()
    result, usage = serve(PROMPT)
    assert result == expected and "DAMAGED" in usage.reasons[0]
    assert (usage.restored_tokens, usage.published_tokens) == (4 * STEP, STEP)


def test_a_segment_that_the_engine_refuses_is_computed(attached, serve, model, expected):
    serve(PROMPT)
    llm, cache = attached()
    answer(llm, PROMPT[:100], 1)

    def truncated(method, ctx, data, size, sequence):
        return method(ctx, data, size // 2, sequence)

    with wrapped(llama_cpp, "llama_state_seq_set_data", truncated):
        assert answer(llm, PROMPT) == expected
    assert cache.usage.restored_tokens == 0 and "refused" in cache.usage.reasons[0]
    answer(llm, PROMPT[:10] + prompt_of(200, seed=1))  # A server never resets its context.
    cache.flush()
    assert cache.usage.published_tokens == 3 * STEP


def test_a_prompt_larger_than_the_cache_keeps_its_head(start_daemon, serve, model_of):
    path, small = model_of(layers=16), start_daemon("--ram", "8MiB", "--max-segments", "1024")
    settings, prompt = {"runtime_dir": str(small.runtime_dir)}, prompt_of(1300)
    first, usage = serve(prompt, path, settings)
    assert 0 < usage.published_tokens < 1280 and usage.reasons
    result, again = serve(prompt, path, settings)
    assert result == first and again.restored_tokens == usage.published_tokens


def test_an_abandoned_stream_is_published_and_its_end_disturbs_no_later_request(
    attached, serve, expected
):
    llm, cache = attached()
    other = prompt_of(300, seed=1)
    stream = llm(other, max_tokens=50, stream=True, temperature=0)
    next(stream)

    def end_it_elsewhere(_):
        thread = threading.Thread(target=stream.close)
        thread.start()
        thread.join()
        assert cache.usage.export_seconds == 0

    assert answer(llm, PROMPT, after_token=end_it_elsewhere) == expected
    cache.flush()
    assert serve(other)[1].restored_tokens


def test_an_interrupted_prefill_keeps_its_whole_batches(attached, expected):
    llm, cache = attached()

    def interrupt(method, batch):
        if batch.batch.pos[0]:
            raise KeyboardInterrupt
        method(batch)

    with wrapped(llm._ctx, "decode", interrupt), pytest.raises(KeyboardInterrupt):
        answer(llm, PROMPT)
    cache.flush()
    assert answer(llm, PROMPT) == expected
    cache.flush()
    assert (cache.usage.live_tokens, cache.usage.published_tokens) == (512, 448)


@pytest.mark.parametrize("prompt", [[-1] * 200, [10**6] * 201, prompt_of(2100)], ids=len)
def test_a_bad_prompt_gets_the_engines_own_error(attached, prompt):
    llm, _ = attached()
    with pytest.raises(RuntimeError, match="llama_decode returned"):
        answer(llm, prompt)


def test_a_dropped_llama_is_freed_at_once_and_has_published(daemon, serve, model):
    llm = load(model)
    kvtier.llama_cpp.attach(llm, runtime_dir=str(daemon.runtime_dir))
    llm(PROMPT, max_tokens=1)
    assert pickle.loads(pickle.dumps(llm)).n_ctx() == llm.n_ctx()
    reference = weakref.ref(llm)
    del llm
    assert reference() is None and serve(PROMPT)[1].restored_tokens


def test_a_closed_cache_leaves_the_llama_working(attached, serve, expected):
    llm, cache = attached()
    cache.close()
    assert answer(llm, PROMPT) == expected
    assert serve(PROMPT)[1].restored_tokens == 0


PROGRAM = """
import os, sys, llama_cpp, kvtier.llama_cpp
llm = llama_cpp.Llama(sys.argv[1], n_threads=1, n_threads_batch=1, verbose=False)
cache = kvtier.llama_cpp.attach(llm, runtime_dir=sys.argv[2], transfer_timeout=300)
llm("a" * 300, max_tokens=1)
if not os.fork():
    llm("b" * 300, max_tokens=1)
    llm.close()
    os._exit(0 if cache.usage.reasons else 1)
assert os.wait()[1] == 0
unfinished = llm("c" * 300, stream=True, temperature=0)
next(unfinished)
"""


def test_neither_a_fork_nor_an_unfinished_stream_holds_up_an_exit(daemon, model):
    command = [sys.executable, "-c", PROGRAM, model, daemon.runtime_dir]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stderr
