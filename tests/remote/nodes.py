"""A daemon with one worker, whose payloads follow from their keys."""

import dataclasses
import os
import subprocess
from pathlib import Path

import numpy as np
from stores import ROOT, eventually

import kvtier
from kvtier.testing import Daemon

BIN_DIR = Path(os.environ.get("KVTIER_BIN_DIR", ROOT / "build/bin")).resolve()
SPEC = kvtier.NamespaceSpec(model="test", tokens_per_segment=512)
# The tests that are not about waiting must not depend on how busy the machine is.
PATIENT = {"--remote-wait-ms": "10000", "--prefill-us": "20000"}


def chain(length, name="prompt"):
    return kvtier.hash_tokens(range(length), 1, salt=name)


def payload(key, size, part=0):
    first = int.from_bytes(key[:7], "little") + (part << 56)
    words = np.arange(first, first + size // 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return words.view(np.uint8)


def clean_environment():
    """So that a developer's own credentials and endpoint cannot reach a test's daemon."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "VALKEYCLI_", "REDISCLI_")):
            del os.environ[name]


class Node:
    def __init__(self, flags, env=None, size=8192):
        self.size = size
        self.daemon = Daemon(BIN_DIR, *[word for pair in flags.items() for word in pair], env=env)
        self.client = kvtier.Client(self.daemon.runtime_dir)
        self.space = self.client.open(SPEC)

    def close(self):
        self.client.close()
        self.daemon.close()

    def open(self, **fields):
        return self.client.open(dataclasses.replace(SPEC, **fields))

    def restart(self):
        self.daemon.start()
        eventually(lambda: self.client.check_daemon() is None)

    def run(self, *arguments):
        command = [BIN_DIR / "kvtier", *arguments, "--runtime-dir", self.daemon.runtime_dir]
        return subprocess.run(command, capture_output=True, text=True)

    def remote(self):
        status = self.daemon.command("status")["remote"]
        return status | {event["name"]: event["count"] for event in status["events"]}

    def await_store(self):
        eventually(lambda: not self.remote()["bypass_reason"])

    def await_idle(self):
        eventually(lambda: (s := self.remote())["pending_uploads"] + s["running_fetches"] == 0)

    def store(self, keys, space=None, first=0):
        sources = [kvtier.Segment(p, payload(keys[p], self.size)) for p in range(first, len(keys))]
        return self.client.store(space or self.space, keys, sources)

    def share(self, keys, space=None):
        assert self.store(keys, space).error is None
        self.await_idle()

    def restore(self, keys, space=None):
        """How many positions came back. Every byte of them must be right."""
        with self.client.acquire(space or self.space, keys, timeout=30) as lease:
            if not lease.is_hit:
                return 0
            rows = np.zeros((lease.length, self.size), np.uint8)
            targets = [kvtier.Segment(position, row) for position, row in enumerate(rows)]
            length = self.client.restore(lease, targets).valid_length
        for key, row in zip(keys[:length], rows, strict=False):
            assert np.array_equal(row, payload(key, self.size)), "a segment came back wrong"
        return length
