"""The proof on a real model. Each run is a new process, and counts the tokens that it evaluates."""

import multiprocessing

import huggingface_hub
import pretrained_worker
import pytest
import torch
import transformers
from support import damage

from kvtier.transformers import attach

pytestmark = pytest.mark.timeout(900)

COLD = [32, 32, 32, 32, 1]


@pytest.fixture
def run(tmp_path):
    """Importing the libraries takes longer than a run, so most runs fork from a server that has
    done only that. Those with `start="spawn"` share nothing, not even Python's hash seed."""
    multiprocessing.set_forkserver_preload(["peft", "transformers.models.llama.modeling_llama"])

    def run(runtime_dir, *prompts, variant="float32", start="forkserver"):
        process = multiprocessing.get_context(start).Process(
            target=pretrained_worker.main,
            args=(tmp_path / "runs", runtime_dir, variant, prompts),
            daemon=True,
        )
        process.start()
        process.join()
        assert process.exitcode == 0
        runs = torch.load(tmp_path / "runs")
        return runs if len(runs) > 1 else runs[0]

    return run


def assert_identical(found, expected):
    assert torch.equal(found["tokens"], expected["tokens"])
    assert torch.equal(found["logits"].view(torch.int32), expected["logits"].view(torch.int32))


def test_hits_and_fallbacks_are_bit_identical_and_a_changed_model_misses(daemon, run):
    whole, branch = run(None, "whole", "branch")
    assert (whole["passes"], branch["passes"]) == (COLD, [32, 32, 32, 32, 9])
    assert not torch.equal(whole["logits"], branch["logits"])

    cold = run(daemon.runtime_dir, "whole")
    assert (cold["passes"], cold["tiers"], cold["reasons"]) == (COLD, {}, [])
    assert_identical(cold, whole)

    ram = run(daemon.runtime_dir, "whole")
    assert (ram["passes"], ram["tiers"]) == ([1], {"RAM": 128})
    assert_identical(ram, whole)

    partial = run(daemon.runtime_dir, "branch")
    assert (partial["passes"], partial["tiers"]) == ([32, 32, 9], {"RAM": 64})
    assert_identical(partial, branch)

    daemon.command("flush")
    daemon.kill()
    daemon.start()
    ssd = run(daemon.runtime_dir, "whole", start="spawn")
    assert (ssd["passes"], ssd["tiers"]) == ([1], {"SSD": 128})
    assert_identical(ssd, whole)

    daemon.kill()
    damage(daemon.ssd_dir, whole["third_segment"].numpy().tobytes())
    daemon.start()
    fallback, healed = run(daemon.runtime_dir, "whole", "whole")
    assert fallback["passes"] == [32, 32, 1]
    assert fallback["reasons"] == ["the restore ended early: DAMAGED"]
    assert healed["passes"] == [1]
    assert_identical(fallback, whole)
    assert_identical(healed, whole)

    changed = {}
    for variant in ("weights", "bfloat16", "lora1", "lora2"):  # The adapters share one name.
        changed[variant] = run(daemon.runtime_dir, "whole", variant=variant)
        assert (changed[variant]["passes"], changed[variant]["reasons"]) == (COLD, []), variant
        assert not torch.equal(changed[variant]["logits"], whole["logits"]), variant

    same_adapter = run(daemon.runtime_dir, "whole", variant="lora1", start="spawn")
    assert same_adapter["passes"] == [1]
    assert_identical(same_adapter, changed["lora1"])


def test_a_pipelines_chat_continues_in_a_model_that_was_loaded_by_another_name(client):
    def load(name):
        return transformers.pipeline("text-generation", name, device="cpu", dtype=torch.float32)

    def reply(pipe, chat):
        return pipe(chat, max_new_tokens=12, do_sample=False)[0]["generated_text"]

    first = load(pretrained_worker.MODEL)
    with attach(first.model, client, tokens_per_segment=8) as attachment:
        chat = reply(first, [{"role": "user", "content": "Describe a lighthouse."}])
    known = attachment.usage.prompt_tokens + 11
    chat.append({"role": "user", "content": "Who lives there?"})

    config = huggingface_hub.try_to_load_from_cache(pretrained_worker.MODEL, "config.json")
    second = load(config.removesuffix("config.json"))
    with attach(second.model, client, tokens_per_segment=8) as attachment:
        assert reply(second, chat) == reply(first, chat)
    assert attachment.usage.restored_tokens == known // 8 * 8
