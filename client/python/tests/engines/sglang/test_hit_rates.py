"""What the daemon and the log say of hits and misses."""

import functools
from array import array
from types import SimpleNamespace

import pytest
import torch
from engine_logs import logged_text
from hicache_rig import PAGE, mha, prompt
from sglang.srt.mem_cache.radix_cache import RadixKey
from support import counted_tokens, english, eventually
from tenants import bound_to_another_user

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
        ("extras.rank", ("--tp-size", "2"), {}),
        ("extras.stage", ("--pp-size", "2"), {}),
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


def test_a_forbidden_tenant_costs_a_prefill_and_one_warning(start_server, daemon, log):
    with bound_to_another_user(daemon, "team-b"), logged_text("kvtier") as client_log:
        server = start_server(settings={"tenant": "team-b"})
        assert [server.write(PROMPT), server.prefetch(PROMPT), server.prefetch(PROMPT)] == [0] * 3
    (warning,) = (line for line in (client_log.text + log.text).splitlines() if "WARNING" in line)
    assert "may not use its tenant" in warning
