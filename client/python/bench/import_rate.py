"""Compares the restore of a transformers model on the CPU with a bare `load` of as many bytes.

The model is random and has the KV of SmolLM2-135M in float32. Each round alternates between the
calls. A restore is timed by `Usage.import_seconds`, which includes getting the tensors.
"""

import argparse
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import torch
import transformers
from timing import add_bin_dir, positive, spread

import kvtier
from kvtier.testing import Daemon
from kvtier.transformers import PrefixCache, _room

LAYERS, HEADS, HEAD_SIZE, STEP = 30, 3, 64, 256
SEGMENT_BYTES = 2 * LAYERS * HEADS * HEAD_SIZE * STEP * 4


def measure(client: kvtier.Client, segments: int, rounds: int) -> dict[str, list[float]]:
    sizes = {"vocab_size": 8, "hidden_size": 2 * HEADS, "intermediate_size": 8}
    config = transformers.AutoConfig.for_model(
        "llama", num_hidden_layers=LAYERS, num_attention_heads=HEADS, head_dim=HEAD_SIZE, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    prompt = torch.randint(8, (1, segments * STEP + 1))

    def new_cache() -> PrefixCache:
        return PrefixCache(model, client, reproducible=False)

    def restore(cache: PrefixCache) -> float:
        usage = cache.prefill(prompt).usage
        if usage.restored_tokens != segments * STEP:
            raise SystemExit(f"the prompt was not restored: {usage}")
        return usage.import_seconds

    space = client.open(kvtier.NamespaceSpec(model="bare", tokens_per_segment=STEP))
    keys = kvtier.hash_tokens(range(segments), 1)
    region = client.register_paged([kvtier.shared_array((segments, SEGMENT_BYTES), np.uint8)])
    places = [kvtier.Placement(at, region, [at]) for at in range(segments)]
    client.publish(space, keys, places).result()
    used = new_cache()
    used.prefill(prompt)

    seconds = defaultdict(list)
    for _ in range(1 + rounds):
        with client.acquire(space, keys) as lease:
            started = time.perf_counter()
            client.load(lease, places).result()
            seconds["load"].append(time.perf_counter() - started)
        seconds["a later hit"].append(restore(used))
        with new_cache() as cache:
            seconds["the first hit"].append(restore(cache))
        with new_cache() as cache, mock.patch.object(_room, "MOST_BYTES", 0):
            seconds["private tensors"].append(restore(cache))
    return {name: times[1:] for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--segments", type=positive, default=16, help="of 11.25 MiB each")
    parser.add_argument("--rounds", type=positive, default=15)
    add_bin_dir(parser)
    arguments = parser.parse_args()

    size = arguments.segments * SEGMENT_BYTES
    ram = (3 * size >> 20) + 1
    with Daemon(arguments.bin_dir, "--policy", "lru", "--ram", f"{ram}MiB") as daemon:
        while daemon.command("status")["arena_touched_bytes"] < ram << 20:
            time.sleep(0.1)
        with kvtier.Client(daemon.runtime_dir) as client:
            seconds = measure(client, arguments.segments, arguments.rounds)
    print(f"{'':<18}{'GB/s':<24}against load")
    for name, times in seconds.items():
        ratios = [bare / each for bare, each in zip(seconds["load"], times, strict=True)]
        print(f"{name:<18}{spread([size / each / 1e9 for each in times]):<24}{spread(ratios)}")


if __name__ == "__main__":
    main()
