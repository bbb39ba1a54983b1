"""What the daemon and the log say of hits and misses."""

import functools
from array import array
from types import SimpleNamespace

import pytest
import torch
from engine_logs import logged_text
from hicache_rig import PAGE, keys_of, mha, prompt
from sglang.srt.mem_cache.radix_cache import RadixKey
from support import counted_tokens, english, eventually
from tenants import bound_to_another_user

from kvtier import Client, Hit
from kvtier.sglang.prompt_lengths import prompt_lengths

PROMPT = prompt(10)
THRESHOLD = 2 * PAGE


def serve(server, tokens):
    """Plays the scheduler, which test_engine_with_model.py has for real. Returns the hit."""
    key = RadixKey(array("q", tokens[:-1])).page_aligned(PAGE)
    tree = SimpleNamespace(prefetch_threshold=THRESHOLD)
    scheduler = SimpleNamespace(tree_cache=tree, page_size=PAGE)
    request = SimpleNamespace(
        rid="request", origin_input_ids=tokens, output_ids=[], prefix_len=0, host_hit_length=0
    )
    prompt_lengths()._lengths.clear()  # The rig gives every request one id.
    pages = prompt_lengths().around_prefetch(
        lambda *_: server.prefetch(key) if len(key) >= THRESHOLD else 0, scheduler, request
    )
    if len(key):
        server.write(key)
    return pages * PAGE


def test_the_hit_rate_is_of_whole_prompts(start_server, daemon):
    text, other = (list(english(topic).encode()) for topic in ("assignment", "formatstrings"))
    prompts = [text[:300], text[:9], text[:32], text[:256], text[:150] + other[:99], other[:70]]
    server = start_server()
    restored = sum(serve(server, each) for each in prompts)
    assert restored == 240 + 144
    eventually(lambda: counted_tokens(daemon) == (restored, sum(map(len, prompts))))


@pytest.mark.parametrize(
    ("field", "flags", "options"),
    [
        ("key_dtype", ("--kv-cache-dtype", "bfloat16"), {}),
        ("layout", (), {"kv": functools.partial(mha, torch.float16)}),
        ("engine_format", (), {}),
    ],
)
def test_drift_is_named_once(start_server, log, monkeypatch, field, flags, options):
    start_server().write(PROMPT)
    if field == "engine_format":
        monkeypatch.setattr("sglang.__version__", "9.9")
    server = start_server(*flags, **options)
    assert [server.prefetch(PROMPT), server.prefetch(PROMPT)] == [0, 0]
    (warning,) = (line for line in log.text.splitlines() if "differs in" in line)
    assert repr(field) in warning


@pytest.mark.parametrize(("flag", "rank"), [("--tp-size", (0, 1)), ("--pp-size", (1, 0))])
def test_a_page_that_only_another_rank_has_is_no_drift(start_server, log, flag, rank):
    assert start_server(flag, "2").write(PROMPT) == 10
    assert start_server(flag, "2", rank=rank).prefetch(PROMPT) == 0
    assert "differs in" not in log.text


def test_a_page_that_only_another_pool_has_is_no_drift(start_server, log):
    server, keys = start_server(pools=["mamba"]), keys_of(PROMPT)[:1]
    assert server.backend._set("mamba", keys, server.fill("mamba", keys), None) == [True]
    assert server.prefetch(PROMPT) == 0
    assert "differs in" not in log.text


def test_windows_and_states_are_fetched_without_counting(start_server, daemon, monkeypatch):
    """As when they are only in a shared store, which an Acquire asks and a Probe does not."""
    tails = {"swa": 3, "mamba": 1}
    server = start_server(pools=list(tails))
    server.write(PROMPT, tails=tails)
    prompt_lengths()._lengths.clear()  # The rig gives every request one id.
    monkeypatch.setattr(Client, "probe", lambda *_, **__: Hit(0))
    hit = server.look_up(PROMPT, tails=tails)
    assert (daemon.command("status")["requests"], counted_tokens(daemon)) == (1, (0, 10 * PAGE))
    assert server.transfer(hit) == 10


def test_a_forbidden_tenant_costs_a_prefill_and_one_warning(start_server, daemon, log):
    with bound_to_another_user(daemon, "team-b"), logged_text("kvtier") as client_log:
        server = start_server(settings={"tenant": "team-b"})
        assert [server.write(PROMPT), server.prefetch(PROMPT), server.prefetch(PROMPT)] == [0] * 3
    (warning,) = (line for line in (client_log.text + log.text).splitlines() if "WARNING" in line)
    assert "may not use its tenant" in warning
