"""Compares the daemon's fetch rate with a benchmark client's, on the same server in the same run.

The daemon's time is that of an Acquire that misses locally, until its answer: every segment is then
verified and in RAM. The two take turns, with the same bytes and connections. Valkey's client is
valkey-benchmark, with values as large as those that the daemon splits its objects into. Garage has
no client of its own, so curl fetches the daemon's objects, and discards them.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nodes import PATIENT, Node, chain, clean_environment
from stores import Garage, Valkey, eventually, program

TARGET = 0.85
ROUNDS = 7
TOTAL = 512 << 20
CONNECTIONS = 8


def valkey_client(store, size):
    size = min(size, (1 << 20) - 64)
    count = TOTAL // size
    command = [program("valkey-benchmark"), "-h", "127.0.0.1", "-p", str(store.port), "--csv"]
    command += ["-c", str(CONNECTIONS), "-n", str(count), "-r", str(count), "--sequential"]
    value = os.urandom(size)
    for number in range(count):
        store.write(f"key:{number:012}", value)

    def bytes_sent():
        return int(store.ask("INFO", "stats").split(b"total_net_output_bytes:")[1].split()[0])

    def rate():
        before = bytes_sent()
        ran = subprocess.run([*command, "-t", "get"], check=True, capture_output=True, text=True)
        assert bytes_sent() - before >= count * size, "some of its GETs missed"
        return float(ran.stdout.splitlines()[-1].split(",")[1].strip('"')) * size

    return rate


def garage_client(store, size):
    urls = [word for name in store.objects() for word in ("-o", "/dev/null", store.url(f"/{name}"))]

    def rate():
        start = time.perf_counter()
        store.curl("--parallel", "--parallel-immediate", "--parallel-max", str(CONNECTIONS), *urls)
        return TOTAL / (time.perf_counter() - start)

    return rate


def measure(kind, client_of, size):
    with contextlib.ExitStack() as stack:
        store = kind(Path(stack.enter_context(tempfile.TemporaryDirectory())) / "store")
        stack.callback(store.kill)
        flags = {"--remote": store.address(), "--ram": "640MiB", "--remote-upload-rate": "8GiB"}
        flags |= PATIENT | {"--remote-connections": str(CONNECTIONS)}
        node = stack.enter_context(contextlib.closing(Node(flags, store.environment(), size)))
        keys = chain(TOTAL // size)
        node.share(keys)
        eventually(lambda: node.daemon.command("status")["arena_touched_bytes"] >= 640 << 20)
        client = client_of(store, size)
        ours, theirs = [], []
        for _ in range(ROUNDS):
            node.daemon.command("prune", "--to", "0", "--yes")
            assert node.client.probe(node.space, keys).length == 0
            start = time.perf_counter()
            with node.client.acquire(node.space, keys, timeout=60) as lease:
                ours.append(TOTAL / (time.perf_counter() - start))
                assert lease.length == len(keys)
            theirs.append(client())
        assert node.remote()["read_bytes"] == ROUNDS * TOTAL and node.restore(keys) == len(keys)
    ratios = sorted(one / other for one, other in zip(ours, theirs, strict=True))
    print(
        f"{kind.__name__:<7}{size >> 10:>6} KiB  kvtier {statistics.median(ours) / 1e9:.2f} GB/s"
        f"  client {statistics.median(theirs) / 1e9:.2f} GB/s"
        f"  ratio {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})",
        flush=True,
    )
    return statistics.median(ratios)


def main():
    clean_environment()
    medians = [
        measure(kind, client_of, size)
        for kind, client_of in [(Valkey, valkey_client), (Garage, garage_client)]
        for size in [2 << 20, 32 << 20]
    ]
    print(f"The lowest ratio is {min(medians):.2f}; the target is {TARGET}.")
    return 0 if min(medians) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
