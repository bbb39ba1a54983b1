"""Directories of disk format 1 open whole.

`python test_upgrade.py BIN_DIR` writes tests/storage/format1.tar.xz anew. The programs in BIN_DIR
and the kvtier package must be those of commit 2b08053, the release that wrote format 1.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pytest

import kvtier
from kvtier.testing import Daemon

ARCHIVE = Path(__file__).parents[3] / "tests/storage/format1.tar.xz"
KIB = 1024
# For each store: directories, the budget in MiB, more flags, prompts, and their segments' sizes.
# More is published than fits, so each store is full and its free space is scattered.
STORES = {
    "single": (1, 8, [], 24, [[20 * KIB] * 9, [300 * KIB + 8] * 3]),
    "mixed": (3, 16, [], 30, [[20 * KIB] * 9, [300 * KIB + 8] * 3, [1300 * KIB] * 2]),
    "large": (4, 32, [], 7, [[5000 * KIB]]),
    "small": (2, 8, [], 60, [[4 * KIB] * 50]),
    "encoded": (2, 8, ["--ssd-codec=zstd"], 12, [[600 * KIB] * 3]),
}


def flags_of(root, name):
    count, budget, more, _, _ = STORES[name]
    directories = [f"--ssd-dir={root}/{name}/disk{n}" for n in range(count)]
    return ["--ram=64MiB", f"--ssd={budget}MiB", "--min-free=0", *directories, *more]


def prompts_of(name):
    *_, count, kinds = STORES[name]
    for number in range(count):
        sizes = kinds[number % len(kinds)]
        model = "pinned" if number == 0 else "replaced" if number == count - 1 else "plain"
        keys = [b"%04d%04d" % (number, position) for position in range(len(sizes))]
        yield kvtier.NamespaceSpec(model=model, tokens_per_segment=16, tenant="team"), keys, sizes


def payload(key, size):
    """Differs for every page, and still compresses to nearly nothing."""
    first = int.from_bytes(hashlib.sha256(key).digest()[:4], "little")
    pages = np.arange(first, first + size // 4096 + 1, dtype=np.uint64)
    return np.repeat(pages, 512).view(np.uint8)[:size]


def restored_lengths(daemon, name):
    lengths = []
    with kvtier.Client(daemon.runtime_dir) as client:
        for spec, keys, sizes in prompts_of(name):
            with client.acquire(client.open(spec), keys) as lease:
                blocks = [np.zeros(size, np.uint8) for size in sizes[: lease.length]]
                targets = [kvtier.Segment(*target) for target in enumerate(blocks)]
                lengths.append(client.restore(lease, targets).valid_length if targets else 0)
            for key, block in zip(keys[: lengths[-1]], blocks, strict=False):
                assert np.array_equal(block, payload(key, block.size))
    return lengths


def write_store(bin_dir, root, name):
    with Daemon(bin_dir, *flags_of(root, name)) as daemon:
        with kvtier.Client(daemon.runtime_dir) as client:
            for spec, keys, sizes in prompts_of(name):
                if spec.model == "replaced":
                    daemon.command("invalidate", "--model=replaced", "--yes")
                sources = map(kvtier.Segment, range(len(keys)), map(payload, keys, sizes))
                client.store(client.open(spec), keys, list(sources))
                daemon.command("flush")
                if spec.model == "pinned":
                    daemon.command("pin", "--model=pinned")
        daemon.start()
        status = daemon.command("status")
        facts = {"lengths": restored_lengths(daemon, name), "pinned": status["pinned_bytes"]}
    (root / name / "facts.json").write_text(json.dumps(facts))


def disk_usage(directories):
    listing = subprocess.run(["du", "-csB1", *directories], capture_output=True, check=True)
    return int(listing.stdout.split()[-2])


@pytest.fixture
def root():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as path, tarfile.open(ARCHIVE) as archive:
        archive.extractall(path, filter="data")
        yield Path(path)


@pytest.mark.parametrize("name", STORES)
def test_a_full_store_of_format_1_opens_whole_and_within_its_budget(start_daemon, root, name):
    facts = json.loads((root / name / "facts.json").read_text())
    assert sum(facts["lengths"]) > 0
    daemon = start_daemon("--ram", "64MiB", *flags_of(root, name)[1:])
    for _ in range(2):
        assert restored_lengths(daemon, name) == facts["lengths"]
        assert daemon.command("status")["pinned_bytes"] == facts["pinned"]
        assert disk_usage((root / name).glob("disk*")) <= STORES[name][1] << 20
        daemon.start()


def test_a_striped_store_waits_untouched_for_a_directory_that_was_left_out(start_daemon, root):
    flags = ["--ram", "64MiB", *flags_of(root, "mixed")[1:]]
    daemon = start_daemon(*flags[:-1])
    ssd = daemon.command("status")["ssd"]
    assert ssd["state"] == "out_of_service"
    assert "striped over 3 directories, and only 2" in ssd["state_reason"]
    daemon.start(*flags)
    facts = json.loads((root / "mixed/facts.json").read_text())
    assert restored_lengths(daemon, "mixed") == facts["lengths"]

    # From now on, the directories are independent.
    daemon.kill()
    shutil.rmtree(root / "mixed/disk0")
    daemon.start()
    assert 0 < sum(restored_lengths(daemon, "mixed")) < sum(facts["lengths"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/var/tmp") as made, tarfile.open(ARCHIVE, "w:xz") as out:
        for store in STORES:
            write_store(Path(sys.argv[1]), Path(made), store)
            out.add(Path(made) / store, store)
