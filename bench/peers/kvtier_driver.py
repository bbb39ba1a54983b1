"""kvtier through its Python client, with the buffer as a region."""

import os
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import grpc

import kvtier
from kvtier.testing import Daemon

from .cache import TIMEOUT_SECONDS, Setup, TieredCache, require
from .work import SMALL, TOKENS_PER_SEGMENT, Buffer, Prefix, Shape


class _Worker(NamedTuple):
    client: kvtier.Client
    space: kvtier.Namespace
    region: kvtier.Region


class _Request(NamedTuple):
    worker: _Worker
    keys: list[bytes]
    places: list[kvtier.Placement]


class Kvtier(TieredCache[_Request]):
    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer)
        os.environ["TMPDIR"] = str(setup.ssd_dir)  # Where `Daemon` keeps its files.
        sizes = ("--ram", f"{setup.ram_bytes}B", "--ssd", f"{setup.ssd_bytes}B")
        self._daemon = Daemon(setup.bin_dir, *sizes, "--policy", "lru")
        self._shape = SMALL
        self._attached: list[_Worker] = []
        self._await_ram()

    def version(self) -> str:
        command = [f"{self.setup.bin_dir}/kvtierd", "--version"]
        return subprocess.check_output(command, text=True).split()[-1]

    def server_pids(self) -> list[int]:
        return [self._daemon.pid]

    def use_shape(self, shape: Shape) -> None:
        self._detach()
        self._shape = shape

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        while len(self._attached) <= worker:
            self._attached.append(self._attach())
        region = self._attached[worker].region
        places = [
            kvtier.Placement(position, region, blocks)
            for position, blocks in enumerate(prefix.blocks.tolist())
        ]
        return _Request(self._attached[worker], [name.encode() for name in prefix.names()], places)

    def publish(self, request: _Request) -> None:
        (client, space, _), keys, places = request
        result = client.publish(space, keys, places, timeout=TIMEOUT_SECONDS).result()
        stored = result.count(kvtier.Outcome.STORED)
        require(stored == len(keys), f"only {stored} segments were stored: {result.error}")

    def restore(self, request: _Request) -> None:
        (client, space, _), keys, places = request
        with client.acquire(space, keys) as lease:
            require(lease.length == len(keys), f"only {lease.length} segments were found")
            result = client.load(lease, places, timeout=TIMEOUT_SECONDS).result()
        require(result.complete, f"a load ended short: {result.shortfall.name}, {result.error}")

    def await_writes(self, published: Sequence[_Request]) -> float:
        # Not through the `kvtier` command, whose start and exit would be timed too.
        with grpc.insecure_channel(f"unix:{self._daemon.runtime_dir}/admin.sock") as channel:
            flush: grpc.UnaryUnaryMultiCallable[bytes, bytes]
            flush = channel.unary_unary("/kvtier.v1.Admin/Flush")
            flush(b"", timeout=TIMEOUT_SECONDS)
        return 0

    def empty_ram(self, request: _Request) -> None:
        self._detach()
        self._daemon.start()
        self._await_ram()

    def discard(self, request: _Request) -> None:
        self._daemon.command("clear", "--yes")
        self._daemon.command("flush")

    def _attach(self) -> _Worker:
        client = kvtier.Client(self._daemon.runtime_dir)
        spec = kvtier.NamespaceSpec(model="peers", tokens_per_segment=TOKENS_PER_SEGMENT)
        piece = self._shape.piece_bytes
        planes = [
            kvtier.Plane(buffer=0, offset=offset, block_stride=piece, run=piece)
            for offset in range(0, self.buffer.size, self.buffer.size // self._shape.planes)
        ]
        layout = kvtier.Layout(self.buffer.block_count(self._shape), planes)
        return _Worker(client, client.open(spec), client.register([self.buffer.fd], layout))

    def _detach(self) -> None:
        while self._attached:
            self._attached.pop().client.close()

    def _await_ram(self) -> None:
        def is_touched() -> bool:
            status = self._daemon.command("status")
            return bool(status["arena_touched_bytes"] >= self.setup.ram_bytes)

        self.wait_until("its RAM was touched", is_touched, interval=0.05)
