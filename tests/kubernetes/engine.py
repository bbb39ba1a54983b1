#!/usr/bin/env python3
"""Stands in for `vllm serve`: takes the chart's arguments, and uses the cache as an engine does.

It reads one JSON command a line, [name, argument...], and answers each with its counts so far.
Every byte that it restores is compared with what its tenant publishes under that key.
"""

import argparse
import collections
import hashlib
import itertools
import json
import random
import sys
import threading
import time

import numpy as np

import kvtier

SEGMENTS = 8  # In a prompt.
SEGMENT_BYTES = 256 << 10
TOKENS_PER_SEGMENT = 16
PATHS = ("region", "staged", "inline")


class Engine:
    def __init__(self, model, tenant):
        self.tenant = tenant
        self.client = kvtier.Client()
        self.space = self.client.open(
            kvtier.NamespaceSpec(model=model, tenant=tenant, tokens_per_segment=TOKENS_PER_SEGMENT)
        )
        self.pages = {path: kvtier.shared_array((SEGMENTS, SEGMENT_BYTES), "u1") for path in PATHS}
        self.region = self.client.register_paged([self.pages["region"]])
        self.counts = collections.Counter()
        self.error = ""
        self.lock = threading.Lock()
        self.stopping = threading.Event()
        self.threads = []

    def _payload(self, key):
        seed = hashlib.sha256(self.tenant.encode() + key).digest()
        return np.frombuffer(np.random.default_rng(list(seed)).bytes(SEGMENT_BYTES), "u1")

    def _request(self, prompt, path):
        client, pages, inline = self.client, self.pages[path], path == "inline"
        keys = kvtier.hash_tokens([prompt] * SEGMENTS * TOKENS_PER_SEGMENT, TOKENS_PER_SEGMENT)
        places = [kvtier.Placement(i, self.region, [i]) for i in range(SEGMENTS)]
        segments = [kvtier.Segment(i, pages[i]) for i in range(SEGMENTS)]
        right = np.stack([self._payload(key) for key in keys])
        pages[:] = 0
        with client.acquire(self.space, keys) as lease:
            error = lease.error
            if path == "region":
                load = client.load(lease, places[: lease.length])
                have = load.result().valid_length
                load.blocks_free.result()
            else:
                have = client.restore(lease, segments[: lease.length], inline=inline).valid_length
        wrong = int((pages[:have] != right[:have]).any(axis=1).sum())
        pages[:] = right
        if path == "region":
            result = client.publish(self.space, keys, places[have:]).result()
        else:
            result = client.store(self.space, keys, segments[have:], inline=inline)
        with self.lock:
            self.error = str(error or self.error)
            self.counts.update(
                {"restored": have, path: have, "wrong": wrong, "refused": bool(error)},
                published=result.count(kvtier.Outcome.STORED),
            )
        if error:
            time.sleep(0.02)  # Stands for the prefill.

    def serve(self, prompts):
        for prompt, path in zip(prompts, itertools.cycle(PATHS)):
            self._request(prompt, path)

    def start(self, prompts):
        """Requests those prompts at random until `stop`, on a thread for each path."""

        def run(path):
            choices = random.Random(path)
            while not self.stopping.is_set():
                self._request(choices.choice(prompts), path)

        self.threads = [threading.Thread(target=run, args=[path]) for path in PATHS]
        for thread in self.threads:
            thread.start()

    def stop(self):
        assert all(thread.is_alive() for thread in self.threads)
        self.stopping.set()
        for thread in self.threads:
            thread.join()

    def look(self):
        pass


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--kv-transfer-config", type=json.loads, required=True)
    options, _ = parser.parse_known_args()
    tenant = options.kv_transfer_config["kv_connector_extra_config"].get("tenant", "")
    engine = Engine(options.model, tenant)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        getattr(engine, name)(*arguments)
        with engine.lock:
            print(json.dumps([engine.counts, engine.error]), flush=True)


if __name__ == "__main__":
    main()
