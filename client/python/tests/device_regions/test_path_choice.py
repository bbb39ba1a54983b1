"""Which path a device region takes: direct, staged or host. Status must say why."""

import os

import device
import numpy as np
import pytest
from device_rig import KEYS, MODES, STAGED_PATHS, Cache, shown_path
from support import BIN_DIR, SPEC, eventually, noise, placements, segments

import kvtier
from kvtier import Code, GpuPath, Outcome
from kvtier._cuda import driver, kernel

NOBODY = 65534


@pytest.mark.parametrize(
    ("flags", "env", "switch", "path", "reason"),
    [
        ((), {}, "none", GpuPath.DIRECT, ""),
        ((), {"CUDA_VISIBLE_DEVICES": ""}, "none", GpuPath.HOST, "GPU"),
        ((), {"TEST_DEVICE_SWITCHES": "exclusive"}, "none", GpuPath.HOST, "exclusive"),
        ((), {"TEST_DEVICE_SWITCHES": "wsl2"}, "wsl2", GpuPath.HOST, "cannot be exported"),
        (("--gpu-copy", "staged"), {}, "full", GpuPath.HOST, "cannot allocate"),
        (("--gpu-copy", "host"), {}, "unpinnable", GpuPath.HOST, "--gpu-copy host"),
    ],
    ids=["shareable", "no GPU", "exclusive", "WSL2", "no memory", "no pin"],
)
def test_the_client_finds_a_path_and_status_says_why(
    start, switched, flags, env, switch, path, reason
):
    daemon, address = start(*flags, env=env), device.allocate(2 << 20)
    with switched(switch), kvtier.Client(daemon.runtime_dir) as client:
        cache = Cache(client, page=1 << 16, allocate=lambda size: address)
        assert cache.region.route.path == path and reason in cache.region.route.reason
        assert shown_path(daemon) == cache.region.route
        cache.assert_round_trip()


@pytest.mark.parametrize(
    ("page", "shareable", "reason"),
    [(4096, True, "average 4096 bytes"), (1 << 16, False, "cannot be exported")],
)
def test_small_pieces_and_private_memory_are_staged(start, page, shareable, reason):
    with kvtier.Client(start().runtime_dir) as client:
        cache = Cache(client, page=page, allocate=lambda size: device.map_chunks(1, shareable))
        assert cache.region.route.path == GpuPath.STAGED and reason in cache.region.route.reason
        cache.assert_round_trip()


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a daemon as another user")
@pytest.mark.parametrize(
    ("allocate", "path"),
    [(device.allocate, GpuPath.STAGED), (lambda size: device.map_chunks(1), GpuPath.DIRECT)],
)
def test_a_daemon_of_another_user_maps_only_what_is_shared_by_descriptor(start, allocate, path):
    driver.devices()  # It opens the stand-in's directory to other users.
    try:
        daemon = start(user=NOBODY)
    except PermissionError:
        pytest.skip(f"{BIN_DIR} is closed to other users")
    with kvtier.Client(daemon.runtime_dir) as client:
        cache = Cache(client, page=1 << 16, allocate=allocate)
        assert cache.region.route.path == path
        cache.assert_round_trip()


def test_the_path_is_chosen_anew_for_each_run_of_the_daemon(start):
    daemon = start()
    with kvtier.Client(daemon.runtime_dir) as client:
        cache = Cache(client, page=1 << 16)
        for path in (GpuPath.HOST, GpuPath.DIRECT, GpuPath.STAGED):
            daemon.start("--gpu-copy", MODES[path], "--ram", "64MiB", "--policy", "lru")
            eventually(lambda path=path: (cache.region.route or [None])[0] == path)
            cache.assert_round_trip()


def test_a_call_with_one_staged_region_is_staged_whole(start):
    with kvtier.Client(start().runtime_dir) as client:
        direct, staged = Cache(client, page=1 << 16), Cache(client)
        assert (direct.region.route.path, staged.region.route.path) == ("direct", "staged")
        sources, targets = [direct.sources[0], staged.sources[1]], direct.targets[:1]
        assert client.publish(direct.space, KEYS, sources).result().count(Outcome.STORED) == 2
        load = client.load(client.acquire(direct.space, KEYS), [*targets, staged.targets[1]])
        assert load.result().valid_length == 2
        assert np.array_equal(direct.loaded()[:, 0], direct.content[:, 0])
        assert np.array_equal(staged.loaded()[:, 1], staged.content[:, 1])


@pytest.mark.parametrize("path", STAGED_PATHS)
def test_a_driver_that_cannot_compile_the_kernel_copies_by_dma(client, monkeypatch):
    def refuse(_):
        raise kvtier.CacheError(Code.INTERNAL, "no compiler")

    monkeypatch.setattr(kernel, "_loaded", refuse)
    Cache(client).assert_round_trip()


def test_a_cache_that_grows_is_used_as_far_as_it_is_mapped(start):
    """Two layers of two chunks each, in one array. At first only their first chunks are there."""
    page, address = device.CHUNK // 2, device.reserve(4)
    content = noise((2, 4, page))

    def commit(half):
        for layer in range(2):
            at = address + (2 * layer + half) * device.CHUNK
            device.map_chunks(1, address=at, replace=False)
            device.upload(at, content[layer, 2 * half : 2 * half + 2])

    commit(0)
    with kvtier.Client(start().runtime_dir) as client:
        region = client.register_paged([device.DeviceArray(address, content.shape)], block_axis=1)
        assert region.route == (GpuPath.STAGED, "only a part of the memory is mapped")
        space, places = client.open(SPEC), placements(region, range(4))
        assert client.publish(space, KEYS, places[:2]).result().count(Outcome.STORED) == 2
        assert client.publish(space, KEYS, places).result().error.code == Code.OUT_OF_RANGE
        beyond = client.load(client.acquire(space, KEYS), placements(region, [2]))
        assert beyond.result().error.code == Code.OUT_OF_RANGE
        commit(1)
        assert client.publish(space, KEYS, places).result().count(Outcome.STORED) == 2
        back = np.zeros((4, 2, page), np.uint8)
        assert client.restore(client.acquire(space, KEYS), segments(back)).complete
    assert np.array_equal(back, content.transpose(1, 0, 2))
