"""A paged cache on the stand-in's GPU, for the tests in this folder."""

import device
import numpy as np
from support import SPEC, chain, noise, placements, segments

import kvtier
from kvtier import GpuPath, Outcome

KEYS = chain(4)
MODES = {GpuPath.DIRECT: "dma", GpuPath.STAGED: "staged", GpuPath.HOST: "host"}
STAGED_PATHS = [GpuPath.STAGED, GpuPath.HOST]


class Cache:
    """Three layers on the GPU. The first half of the blocks has content, and the rest is zero."""

    def __init__(self, client, positions=4, page=4096, allocate=device.allocate):
        self.client, self.keys, self.space = client, chain(positions), client.open(SPEC)
        self.content = noise((3, positions, page))
        self.shape = (3, 2 * positions, page)
        self.address = allocate(2 * self.content.size)
        device.upload(self.address, np.concatenate([self.content, 0 * self.content], axis=1))
        self.layers = [
            device.DeviceArray(self.address + layer * 2 * positions * page, self.shape[1:])
            for layer in range(3)
        ]
        self.region = client.register_paged(self.layers)
        self.sources = placements(self.region, range(positions))
        self.targets = placements(self.region, range(positions, 2 * positions))

    def publish(self, **options):
        return self.client.publish(self.space, self.keys, self.sources, **options)

    def store(self):
        rows = segments(self.content.transpose(1, 0, 2))
        assert self.client.store(self.space, self.keys, rows).error is None
        return self.client.acquire(self.space, self.keys)

    def load(self, lease=None, **options):
        lease = lease or self.client.acquire(self.space, self.keys)
        return self.client.load(lease, self.targets, **options)

    def loaded(self, stream=0):
        return device.download(self.address, self.shape, stream)[:, len(self.keys) :]

    def assert_round_trip(self):
        assert self.publish().result().outcomes == (Outcome.STORED,) * len(self.keys)
        assert self.load().result().valid_length == len(self.keys)
        assert np.array_equal(self.loaded(), self.content)


def shown_path(daemon):
    (shown,) = daemon.command("status")["gpu_paths"]
    assert shown["device"] == kvtier.gpu_uuid(0)
    return shown["path"], "" if shown["path"] == "direct" else shown["reason"]
