"""Helpers that the suites share."""

import os
import pydoc_data.topics
import time
from pathlib import Path

import numpy as np

import kvtier

ROOT = Path(__file__).resolve().parents[3]
BIN_DIR = Path(os.environ.get("KVTIER_BIN_DIR", ROOT / "build/bin")).resolve()
SPEC = kvtier.NamespaceSpec(model="test", tokens_per_segment=16)


def chain(length, name="prompt"):
    return kvtier.hash_tokens(range(length), 1, salt=name)


def english(topic):
    """Real text, from Python's own manual."""
    return " ".join(pydoc_data.topics.topics[topic].split())


def counted_tokens(daemon):
    """The two sides of the daemon's hit rate."""
    status = daemon.command("status")
    return status["restored_tokens"], status["requested_tokens"]


def noise(shape, seed=0):
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)


def segments(rows, group=0):
    return [kvtier.Segment(position, row, group) for position, row in enumerate(rows)]


def placements(region, blocks):
    """One block for each position."""
    return [kvtier.Placement(position, region, [block]) for position, block in enumerate(blocks)]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def damage(ssd_dir, payload):
    """Flips one bit where the SSD tier keeps `payload`."""
    for path in ssd_dir.iterdir():
        offset = path.read_bytes().find(payload) if path.is_file() else -1
        if offset >= 0:
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(bytes([payload[0] ^ 1]))
            return
    raise AssertionError("the payload is not on the SSD")
