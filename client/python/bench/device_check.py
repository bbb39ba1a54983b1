"""Checks torch tensors and a transformers model on a device, against a real daemon.

It downloads nothing. Exits with 0 if all passed, 77 if the machine lacks a GPU or a package, and 1
on a failure.
"""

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
    from kvtier._engines import checksum
    from kvtier.testing import Daemon
    from kvtier.transformers import PrefixCache, Usage, only_observes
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
        if region.route:
            print(f"The paged cache's path is {region.route.path.value}. {region.route.reason}")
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


def check_checksum(device: torch.device) -> None:
    weights = [torch.randn(1000, 1000, device=device) for _ in range(2)]
    before = checksum.checksum(weights)
    weights[1][[0, 1]] = weights[1][[1, 0]]
    expect("swapping two rows changes the checksum", checksum.checksum(weights) != before, before)
    if device.type == "cuda":
        place = weights[0].device
        expect("the GPU takes that checksum itself", checksum.has_int8_products(place), place)


def check_model(
    client: kvtier.Client, daemon: Daemon, device: torch.device, reproducible: bool
) -> None:
    sizes = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.AutoConfig.for_model(
        "llama", num_hidden_layers=2, num_attention_heads=2, eos_token_id=None, **sizes
    )
    model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = model.to(device).eval()
    cache = PrefixCache(model, client, tokens_per_segment=64, reproducible=reproducible)
    prompt = torch.randint(512, (1, 256), device=device)
    passes: list[int] = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(
        only_observes(lambda _, inputs: passes.append(inputs[0].shape[1]))
    )

    def generate() -> tuple[torch.Tensor, Usage]:
        passes.clear()
        output, usage = cache.generate(
            prompt, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
        )
        return torch.stack(output.logits), usage

    cold, usage = generate()
    prefill = [64] * 4 if reproducible else [256]
    published = usage.published_tokens == 256 and passes == [*prefill, 1, 1, 1, 1]
    expect(f"a cold run publishes, after passes of {prefill}", published, (usage, passes))
    for tier in (kvtier.Tier.RAM, kvtier.Tier.SSD):
        if tier == kvtier.Tier.SSD:
            daemon.command("flush")
            daemon.start()
        logits, usage = generate()
        hit = usage.hit_tokens_by_tier == {tier: 256} and passes == [1] * 4
        expect(f"a hit in {tier.name} leaves one token", hit, (usage, passes))
        expect("and changes no bit", torch.equal(logits, cold), (logits - cold).abs().max())
    if device.type == "cuda":
        paths = daemon.command("status")["gpu_paths"]
        expect(f"KV went through a device region, by {paths}", bool(paths), "status has no path")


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
        check_checksum(arguments.device)
        for reproducible in (False, True):
            check_model(client, daemon, arguments.device, reproducible)


if __name__ == "__main__":
    main()
