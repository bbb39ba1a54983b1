"""kvtier through its Python client, with the buffer as a region."""

import os
import subprocess

import kvtier
from kvtier.testing import Daemon

from .cache import TIMEOUT_SECONDS, Setup, TieredCache, require
from .work import SEGMENT_SIZES, TOKENS_PER_SEGMENT, Buffer, Prefix


class Kvtier(TieredCache):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        os.environ["TMPDIR"] = str(setup.ssd_dir)  # Where `Daemon` keeps its files.
        sizes = ("--ram", f"{setup.ram_bytes}B", "--ssd", f"{setup.ssd_bytes}B")
        self._daemon = Daemon(setup.bin_dir, *sizes, "--policy", "lru")
        self._attach()

    def version(self) -> str:
        command = [f"{self.setup.bin_dir}/kvtierd", "--version"]
        return subprocess.check_output(command, text=True).split()[-1]

    def server_pids(self) -> list[int]:
        return [self._daemon.pid]

    def prepare(self, prefix: Prefix) -> None:
        region = self._regions[prefix.segment_bytes]
        self._keys = [name.encode() for name in prefix.names()]
        self._places = [
            kvtier.Placement(position, region, [block])
            for position, block in enumerate(prefix.blocks)
        ]

    def publish(self) -> None:
        result = self._client.publish(
            self._space, self._keys, self._places, timeout=TIMEOUT_SECONDS
        ).result()
        stored = result.count(kvtier.Outcome.STORED)
        require(stored == len(self._keys), f"only {stored} segments were stored: {result.error}")

    def restore(self) -> None:
        with self._client.acquire(self._space, self._keys) as lease:
            require(lease.length == len(self._keys), f"only {lease.length} segments were found")
            result = self._client.load(lease, self._places, timeout=TIMEOUT_SECONDS).result()
        require(result.complete, f"a load ended short: {result.shortfall.name}, {result.error}")

    def await_writes(self) -> float:
        self._daemon.command("flush")
        return 0

    def empty_ram(self) -> None:
        self._client.close()
        self._daemon.start()
        self._attach()

    def discard(self) -> None:
        self._daemon.command("clear", "--yes")
        self._daemon.command("flush")

    def _attach(self) -> None:
        self._client = kvtier.Client(self._daemon.runtime_dir)
        spec = kvtier.NamespaceSpec(model="peers", tokens_per_segment=TOKENS_PER_SEGMENT)
        self._space = self._client.open(spec)
        self._regions = {size: self._register(size) for size in SEGMENT_SIZES}
        self.wait_until("its RAM was touched", self._ram_is_touched, interval=0.05)

    def _register(self, segment_bytes: int) -> kvtier.Region:
        plane = kvtier.Plane(buffer=0, offset=0, block_stride=segment_bytes, run=segment_bytes)
        layout = kvtier.Layout(self.buffer.size // segment_bytes, (plane,))
        return self._client.register([self.buffer.fd], layout)

    def _ram_is_touched(self) -> bool:
        return bool(self._daemon.command("status")["arena_touched_bytes"] >= self.setup.ram_bytes)
