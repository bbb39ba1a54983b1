"""Device regions, against the stand-in for the CUDA driver."""

import os
from concurrent import futures

import device
import numpy as np
import pytest
from support import BIN_DIR, SPEC, chain, eventually, noise, placements, segments

import kvtier
from kvtier import Outcome, Tier
from kvtier._cuda import driver

DRIVER_DIR = BIN_DIR.parent / "test-device"
KEYS = chain(4)


@pytest.fixture(scope="module", autouse=True)
def device_dir(tmp_path_factory):
    """By path, because importing torch may already have loaded a real driver under its name."""
    directory = tmp_path_factory.mktemp("device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE_DIR", str(directory))
        patch.setattr(driver, "LIBRARY", str(DRIVER_DIR / "libcuda.so.1"))
        yield directory


@pytest.fixture
def daemon(start_daemon):
    flags = ("--gpu", "16MiB", "--share-gpu-pool", "on", "--ssd", "64MiB")
    return start_daemon(*flags, env={"LD_LIBRARY_PATH": str(DRIVER_DIR)})


@pytest.mark.parametrize("allocate", [device.allocate, lambda size: device.map_chunks(3)])
def test_strided_views_of_device_memory_share_segments_with_the_host(client, daemon, allocate):
    """Two layers of [kv, block, page], interleaved, starting inside their allocation."""
    shape, start = (2, 2, 8, 1 << 17), 4096  # kv, layer, block, page
    content = noise(shape)
    address = allocate(content.size + start) + start
    device.upload(address, content)
    strides = (content.strides[0], *content.strides[2:])
    layers = [
        device.DeviceArray(address + layer * content.strides[1], (2, *shape[2:]), strides)
        for layer in range(2)
    ]
    space, region = client.open(SPEC), client.register_paged(layers, block_axis=1)
    published = client.publish(space, KEYS, placements(region, range(4))).result()
    assert published.count(Outcome.STORED) == 4

    daemon.command("flush")
    daemon.start()
    lease, on_host = client.acquire(space, KEYS), np.zeros((4, 2, 2, shape[3]), np.uint8)
    assert client.load(lease, placements(region, range(4, 8))).result().valid_length == 4
    assert client.restore(lease, segments(on_host)).complete
    assert region.unregister() is None
    assert np.array_equal(device.download(address, shape)[:, :, 4:], content[:, :, :4])
    assert np.array_equal(on_host, content[:, :, :4].transpose(2, 1, 0, 3))


def test_a_publish_comes_after_the_work_on_its_stream(client, device_dir):
    content = noise((4, 4096))
    source, pages, stream = device.allocate(16384), device.allocate(16384), device.new_stream()
    device.upload(source, content)
    space, region = client.open(SPEC), client.register_paged([device.DeviceArray(pages, (4, 4096))])
    stall = device_dir / f"stall-{os.getpid()}"
    stall.touch()
    try:
        device.copy(pages, source, content.size, stream, wait=False)
        publish = client.publish(space, KEYS, placements(region, range(4)), stream=stream)
        with pytest.raises(futures.TimeoutError):
            publish.result(0.3)
    finally:
        stall.unlink()
    assert publish.result().count(Outcome.STORED) == 4
    back = np.zeros_like(content)
    client.restore(client.acquire(space, KEYS), segments(back))
    assert np.array_equal(back, content)


@pytest.mark.parametrize("on_stream", [False, True])
def test_each_layer_is_in_place_once_it_has_been_awaited(client, daemon, device_dir, on_stream):
    content, space, stream = noise((4, 3, 4096)), client.open(SPEC), device.new_stream()
    client.store(space, KEYS, segments(content))
    layers = [device.DeviceArray(device.allocate(16384), (4, 4096)) for _ in range(3)]
    places = placements(client.register_paged(layers), range(4))
    stall = device_dir / f"stall-{daemon.pid}"
    if on_stream:
        stall.touch()
    load = client.load(client.acquire(space, KEYS), places, layers=3)
    if on_stream:
        assert load.await_layer(0, stream) and not load.done()
        stall.unlink()
    for index, layer in enumerate(layers):
        assert load.await_layer(index, stream if on_stream else None)
        assert np.array_equal(device.download(layer.address, (4, 4096), stream), content[:, index])
    assert load.result().valid_length == 4
    assert not client.load(client.join((7, 0, 4)), places, layers=3).await_layer(0)


def test_the_gpu_tier_can_be_viewed_in_place(client):
    content, space = noise((4, 4096)), client.open(SPEC)
    client.store(space, KEYS, segments(content))
    region = client.register_paged([device.DeviceArray(device.allocate(16384), (4, 4096))])
    client.load(client.acquire(space, KEYS), placements(region, range(4))).result()
    eventually(lambda: client.probe(space, KEYS).positions_in(Tier.GPU) == 4)
    with client.view(client.acquire(space, KEYS), gpu=True) as view:
        (piece,) = view.segments[2].pieces
        found = device.download(piece.__cuda_array_interface__["data"][0], 4096)
    assert view.held and np.array_equal(found, content[2])


def test_memory_that_cannot_be_exported_or_was_replaced_is_refused(client):
    private = device.DeviceArray(device.map_chunks(1, shareable=False), (4, 4096))
    with pytest.raises(kvtier.CacheError, match="cannot be shared"):
        client.register_paged([private])
    with pytest.raises(kvtier.CacheError, match="outside their allocation"):
        client.register([device.DeviceArray(device.allocate(4096), (1 << 30,))])

    pages = device.DeviceArray(device.map_chunks(1), (4, 4096))
    places = placements(client.register_paged([pages]), range(4))
    device.map_chunks(1, address=pages.address)
    assert "replaced" in str(client.publish(client.open(SPEC), KEYS, places).result().error)
