"""Checks torch tensors and a transformers model on a device, against a real daemon.

It downloads nothing. Exits with 0 if all passed, 77 if the machine lacks a GPU or a package, and 1
on a failure.
"""

from __future__ import annotations

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

SKIPPED = 77

try:
    import torch
    import transformers

    import kvtier
    from kvtier.testing import Daemon
    from kvtier.transformers import PrefixCache, Usage
except ModuleNotFoundError as missing:
    print(f"Skipped: {sys.executable} has no {missing.name}.")
    sys.exit(SKIPPED)


def expect(what: str, holds: bool, evidence: object) -> None:
    if not holds:
        sys.exit(f"FAILED: {what}: {evidence}")
    print(f"ok: {what}")


def check_tensors(client: kvtier.Client, device: torch.device) -> None:
    """Four layers of [kv, block, token, head, dim], as views of one allocation."""
    shape, dtype, on_gpu = (5, 2, 16, 16, 8, 128), torch.bfloat16, device.type == "cuda"
    whole = (
        torch.zeros(shape, dtype=dtype, device=device)
        if on_gpu
        else kvtier.shared_tensor(shape, dtype)
    )
    cache = whole[1:]
    space = client.open(kvtier.NamespaceSpec(model="tensors", tokens_per_segment=16))
    keys = kvtier.hash_tokens(range(8), 1)
    # On a stream of its own, and with no synchronising, so that only the client orders the work.
    stream: Any = contextlib.nullcontext()
    if on_gpu:
        torch.cuda.synchronize(device)
        stream = torch.cuda.stream(torch.cuda.Stream(device))
    with stream, client.register_paged(list(cache), block_axis=1) as region:
        content = torch.randn_like(cache[:, :, :8])
        cache[:, :, :8] = content
        sources = [kvtier.Placement(at, region, [at]) for at in range(8)]
        published = client.publish(space, keys, sources).result()
        expect("publish", published.count(kvtier.Outcome.STORED) == 8, published)

        lease = client.acquire(space, keys)
        targets = [kvtier.Placement(at, region, [8 + at]) for at in range(8)]
        load = client.load(lease, targets, layers=len(cache) if on_gpu else 0)
        layers_match = [
            load.await_layer(layer) and torch.equal(cache[layer, :, 8:], content[layer])
            for layer in range(len(cache))
        ]
        expect("load", all(layers_match) and not whole[0].any(), (layers_match, load.result()))

        private = torch.zeros_like(content)
        result = client.restore(lease, [kvtier.Segment(at, private[:, :, at]) for at in range(8)])
        expect("restore", torch.equal(private, content), result)


def check_model(client: kvtier.Client, daemon: Daemon, device: torch.device) -> None:
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.AutoConfig.for_model(
        "llama", num_hidden_layers=2, num_attention_heads=2, eos_token_id=None, **sizes
    )
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    cache = PrefixCache(model.to(device).eval(), client, tokens_per_segment=64)
    prompt = torch.randint(512, (1, 256), device=device)
    passes: list[int] = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].shape[1]))

    def generate() -> tuple[torch.Tensor, Usage]:
        passes.clear()
        output, usage = cache.generate(
            prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(output.logits), usage

    cold, usage = generate()
    expect("a cold run publishes", usage.published_tokens == 256, usage)
    for tier in (kvtier.Tier.RAM, kvtier.Tier.SSD):
        logits, usage = generate()
        hit = usage.hit_tokens_by_tier == {tier: 256} and passes == [1] * 4
        expect(f"a hit in {tier.name} leaves one token", hit, (usage, passes))
        expect("and changes no bit", torch.equal(logits, cold), (logits - cold).abs().max())
        daemon.command("flush")
        daemon.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin_dir", type=Path, help="where kvtierd is")
    parser.add_argument("--library-path", help="LD_LIBRARY_PATH for kvtierd, but not for torch")
    parser.add_argument("--device", type=torch.device, default="cuda")
    arguments = parser.parse_args()
    if arguments.device.type == "cuda" and not torch.cuda.is_available():
        print("Skipped: torch finds no GPU.")
        sys.exit(SKIPPED)
    print(f"torch {torch.__version__} and transformers {transformers.__version__}")
    flags = ("--policy", "lru", "--ram", "64MiB", "--ssd", "64MiB")
    env = {"LD_LIBRARY_PATH": arguments.library_path} if arguments.library_path else {}
    with (
        Daemon(arguments.bin_dir, *flags, env=env) as daemon,
        kvtier.Client(daemon.runtime_dir) as client,
    ):
        check_tensors(client, arguments.device)
        check_model(client, daemon, arguments.device)


if __name__ == "__main__":
    main()
