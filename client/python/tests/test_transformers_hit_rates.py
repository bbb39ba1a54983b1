"""What the daemon and the usage say of hits and misses, for real text in a real tokenizer."""

import pytest
import torch
import transformers
from attached import Twins, next_turn, padded
from pretrained_worker import MODEL
from support import counted_tokens, english, eventually
from tenants import bound_to_another_user
from tiny_models import ARCHITECTURES, prompt, tiny

from kvtier import MissReason
from kvtier.transformers import PrefixCache, attach


@pytest.fixture(scope="module")
def chats():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    manual = english("assignment")
    questions = [
        f"{manual[:1500]} What does an assignment do?",
        "Hello!",
        f"{manual[:1500]} May a target be starred?",
        f"{manual[:700]} Sum that up.",
        english("formatstrings")[:900],
        f"{manual[:1500]} What does an assignment do?",
    ]
    options = {"add_generation_prompt": True, "return_tensors": "pt", "return_dict": True}
    turns = ([{"role": "user", "content": each}] for each in questions)
    return [tokenizer.apply_chat_template(turn, **options)["input_ids"] for turn in turns]


@pytest.mark.parametrize("adapter", ["attach", "PrefixCache"])
def test_the_hit_rate_is_of_whole_prompts(client, daemon, chats, adapter):
    model, usages = tiny(vocab_size=49152), []
    if adapter == "attach":
        attachment = attach(model, client, tokens_per_segment=128, keep_last=False)
        for chat in chats:
            model.generate(chat, attention_mask=torch.ones_like(chat), max_new_tokens=2)
            usages.append(attachment.usage)
    else:
        cache = PrefixCache(model, client, tokens_per_segment=128)
        usages = [cache.prefill(chat).usage for chat in chats]
    restored, whole = sum(each.restored_tokens for each in usages), sum(c.shape[1] for c in chats)
    assert chats[1].shape[1] < 126 and 0.3 < restored / whole < 0.6
    eventually(lambda: counted_tokens(daemon) == (restored, whole))
    assert daemon.command("status")["requests"] == len(chats)


def test_a_short_prompt_does_not_wait_for_the_daemon(client, daemon):
    twins = Twins(client)
    daemon.freeze()
    twins.generate(prompt(3))
    daemon.thaw()
    eventually(lambda: counted_tokens(daemon) == (0, 3))


def test_the_previous_calls_kv_is_not_counted(client, daemon):
    twins = Twins(client)
    assert twins.restored(next_turn(twins.generate(prompt(21)), added=5)) == 24
    eventually(lambda: counted_tokens(daemon) == (0, 21 + 6))


def test_a_row_that_is_leased_twice_counts_once(client, daemon):
    """The longer row needs another window, at the column where the shorter one's hit ends."""
    model = tiny("mistral", **ARCHITECTURES["mistral"])
    twins, cold = Twins(client, model, keep_last=False), prompt(200)[:, 100:116]
    twins.generate(prompt(41))
    assert twins.restored(**padded(prompt(41), cold)) == 25
    assert counted_tokens(daemon)[1] == 41 + 41 + 16


@pytest.mark.parametrize("field", ["key_dtype", "engine_format"])
def test_drift_is_named_once(client, caplog, monkeypatch, field):
    first, model, prompts = Twins(client), tiny(), (prompt(20), prompt(40).flip(1))
    for tokens in prompts:
        first.generate(tokens)
        assert first.usage.miss.reason == MissReason.NEVER_SEEN
    if field == "key_dtype":
        model.to(torch.bfloat16)
    else:
        monkeypatch.setattr("kvtier.transformers._identity.transformers.__version__", "9.9")
    twins = Twins(client, model)
    for tokens in prompts:
        twins.generate(tokens)
        assert twins.usage.miss.reason == MissReason.OTHER_NAMESPACE
        assert field in twins.usage.miss.differing_fields
    assert len(caplog.records) == 1 and repr(field) in caplog.text


def test_a_forbidden_tenant_costs_a_prefill_and_one_warning(client, daemon, caplog):
    with bound_to_another_user(daemon, "team-b"):
        caplog.clear()
        twins = Twins(client, tenant="team-b")
        for length in (20, 3, 20, 20):
            twins.generate(prompt(length))
            assert twins.passes[0] == length
    assert len(twins.usage.reasons) == 1
    assert len(caplog.records) == 1 and "may not use its tenant" in caplog.text
