"""A made-up load that gives each of the dashboard's panels something to show.

Tenant "chat" holds conversations throughout. Tenant "batch" floods the cache for the middle half of
the run, with prompts that seldom return. In the last third, a second chat engine has another dtype.
No model runs, so the reported prefill and decoding times are invented.
"""

import argparse
import random
import time
from dataclasses import replace

import numpy as np

import kvtier

TOKENS_PER_SEGMENT = 256
LONGEST_PROMPT = 24
PREFILL_SECONDS_PER_TOKEN = 1e-4
STEP_SECONDS = 0.1


class Engine:
    def __init__(self, runtime_dir: str, name: str, spec: kvtier.NamespaceSpec) -> None:
        self.client = kvtier.Client(runtime_dir, name)
        self.space = self.client.open(spec)
        pages = kvtier.shared_array((LONGEST_PROMPT, 128 << 10), np.uint8)
        region = self.client.register_paged([pages])
        self.places = [kvtier.Placement(block, region, [block]) for block in range(LONGEST_PROMPT)]

    def serve(self, prompt: int, length: int) -> None:
        keys = [b"%012d%04d" % (prompt, position) for position in range(length)]
        start = time.monotonic()
        with self.client.acquire(self.space, keys) as lease:
            load = self.client.load(lease, self.places[: lease.length])
            have = load.result().valid_length
            load.blocks_free.result()
        restore_seconds = time.monotonic() - start
        self.client.publish(self.space, keys, self.places[have:length]).result()
        tokens = (length - have) * TOKENS_PER_SEGMENT + 1
        steps = [random.lognormvariate(-4, 0.3) for _ in range(20)]
        report = kvtier.RequestReport(
            namespace=self.space,
            prefill_start_tokens=have * TOKENS_PER_SEGMENT,
            prefill_tokens=tokens,
            prefill_seconds=tokens * PREFILL_SECONDS_PER_TOKEN,
            ttft_seconds=restore_seconds + tokens * PREFILL_SECONDS_PER_TOKEN,
            tpot_seconds=sum(steps) / len(steps),
            decode_event_seconds=steps,
            output_tokens=len(steps) + 1,
        )
        self.client.report(report)


def run(runtime_dir: str, seconds: float) -> None:
    spec = kvtier.NamespaceSpec(
        model="llama-8b", tenant="chat", key_dtype="bf16", tokens_per_segment=TOKENS_PER_SEGMENT
    )
    chat = Engine(runtime_dir, "chat-0", spec)
    drifted = Engine(runtime_dir, "chat-1", replace(spec, key_dtype="fp8"))
    batch = Engine(runtime_dir, "batch-0", replace(spec, tenant="batch", model="qwen-7b"))
    lengths = dict.fromkeys(range(40), 6)
    start = time.monotonic()
    while (progress := (time.monotonic() - start) / seconds) < 1:
        conversation = random.choice(list(lengths))
        engine = drifted if progress > 2 / 3 and random.random() < 0.2 else chat
        engine.serve(conversation, lengths[conversation])
        lengths[conversation] += 2
        if random.random() < 0.1 or lengths[conversation] > LONGEST_PROMPT:
            lengths[max(lengths) + 1] = 6
            del lengths[conversation]
        if 0.25 < progress < 0.75:
            batch.serve(random.randrange(1000), 8)
        time.sleep(STEP_SECONDS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime_dir")
    parser.add_argument("seconds", type=float)
    random.seed(1)
    run(**vars(parser.parse_args()))
