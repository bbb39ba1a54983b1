"""Takes the steps of tests/client/scenarios/faults.txt with the Python client.

worker.cc in that folder is its twin. Each method is a verb, and returns the step's reply.
"""

import os
from concurrent import futures
from types import SimpleNamespace

import numpy as np

import kvtier
from kvtier import Outcome

BLOCKS = 4
BLOCK = 8192


def payload(prompt, position):
    return (1 + (prompt * 64 + np.arange(BLOCK) * (position + 1)) % 251).astype(np.uint8)


def reply(error=None, **fields):
    return {"error": error.code.name if error else "OK", "message": str(error or ""), **fields}


def loaded(result):
    return reply(result.error, valid=result.valid_length, shortfall=result.shortfall.name.lower())


def published(result):
    stored, abandoned = result.count(Outcome.STORED), result.count(Outcome.ABANDONED)
    return reply(result.error, stored=stored, abandoned=abandoned)


def keys_of(step):
    return [bytes([step.prompt * 16 + at]) * step.key_bytes for at in range(step.keys)]


class PythonWorker:
    def __init__(self):
        self.pid = os.getpid()
        self._memory = kvtier.SharedMemory(BLOCKS * BLOCK)
        self._blocks = self._memory.bytes.reshape(BLOCKS, BLOCK)
        self._spaces, self._leases = {}, {}
        self._client = self._region = None

    def take(self, step):
        """Python raises for some of the bad arguments for which C++ returns a status."""
        try:
            return getattr(self, step["verb"])(SimpleNamespace(**step)) or reply()
        except ValueError as error:
            return reply(kvtier.CacheError(kvtier.Code.INVALID_ARGUMENT, str(error)))
        except kvtier.CacheError as error:
            if step["verb"] != "register":  # No other call may raise for a fault.
                raise
            return reply(error)

    def end(self):
        if self._client:
            self._client.close()

    def connect(self, step):
        self._client = kvtier.Client(step.runtime_dir)

    def check(self, step):
        return reply(self._client.check_daemon(step.timeout))

    def open(self, step):
        spec = kvtier.NamespaceSpec(model="test", tokens_per_segment=step.tokens)
        self._spaces[step.space] = self._client.open(spec, timeout=step.timeout)

    def register(self, step):
        layout = kvtier.Layout(step.blocks, [kvtier.Plane(0, 0, BLOCK, BLOCK)])
        with open(os.devnull, "rb") as unsealed:
            buffer = self._memory if step.sealed else unsealed.fileno()
            self._region = self._client.register([buffer], layout, timeout=step.timeout)

    def unregister(self, step):
        return reply(self._region.unregister(step.timeout))

    def drop_region(self, step):
        self._region = None

    def report(self, step):
        report = kvtier.RequestReport(ttft_seconds=step.ttft)
        return reply(self._client.report(report, step.timeout))

    def close(self, step):
        self._client.close()

    def probe(self, step):
        space = self._spaces[step.space]
        hit = self._client.probe(space, keys_of(step), have=step.have, timeout=step.timeout)
        return reply(hit.error, length=hit.length)

    def acquire(self, step):
        lease = self._leases[step.lease] = self._client.acquire(
            self._spaces[step.space],
            keys_of(step),
            have=step.have,
            request_id=step.request,
            lease_seconds=step.lease_seconds,
            timeout=step.timeout,
        )
        return reply(lease.error, length=lease.length, ssd=lease.hit.positions_in(kvtier.Tier.SSD))

    def join(self, step):
        token = self._leases["main"].token if "main" in self._leases else (7, 0, BLOCKS)
        self._leases[step.lease] = self._client.join(token)

    def release(self, step):
        return reply(held=self._leases[step.lease].release())

    def drop_lease(self, step):
        del self._leases[step.lease]

    def start_load(self, step):
        lease, options = self._leases[step.lease], {"shard": step.shard, "timeout": step.timeout}
        self._load = self._client.load(lease, self._placements(step), **options)

    def start_publish(self, step):
        space, options = self._spaces[step.space], {"shard": step.shard, "timeout": step.timeout}
        self._publish = self._client.publish(
            space, keys_of(step), self._placements(step), **options
        )

    def cancel_load(self, step):
        self._load.cancel()

    def abandon_publish(self, step):
        self._publish.abandon()

    def wait_load(self, step):
        return loaded(self._load.result(60))

    def wait_publish(self, step):
        return published(self._publish.result(60))

    def blocks(self, step):
        return reply(free=bool(futures.wait([self._load.blocks_free], step.timeout).done))

    def restore(self, step):
        lease = self._leases[step.lease]
        return loaded(self._client.restore(lease, self._segments(step), **self._options(step)))

    def store(self, step):
        space, sources = self._spaces[step.space], self._segments(step)
        return published(self._client.store(space, keys_of(step), sources, **self._options(step)))

    def view(self, step):
        lease = self._leases[step.lease]
        self._view = self._client.view(lease, step.first, shard=step.shard, timeout=step.timeout)
        return loaded(self._view.result) | {"segments": len(self._view.segments)}

    def close_view(self, step):
        return reply(held=self._view.close(step.timeout))

    def fill(self, step):
        self._blocks[:] = [payload(step.prompt, at) for at in range(BLOCKS)]

    def wipe(self, step):
        self._blocks[:] = 0

    def memory(self, step):
        right = [np.array_equal(self._blocks[at], payload(step.prompt, at)) for at in range(BLOCKS)]
        return reply(right=right, zero=not self._blocks.any())

    def _placements(self, step):
        def place(at):
            if step.size == BLOCK:
                return {"blocks": [at + step.shift]}
            return {"ranges": [kvtier.Range(0, at * BLOCK, step.size)]}

        positions = range(step.first, step.end)
        return [
            kvtier.Placement(at, self._region, group=step.group, **place(at)) for at in positions
        ]

    def _segments(self, step):
        positions = range(step.first, step.end)
        return [kvtier.Segment(at, self._blocks[at, : step.size], step.group) for at in positions]

    def _options(self, step):
        return {"shard": step.shard, "timeout": step.timeout, "inline": step.path == "inline"}
