"""Loads and publishes of device regions on every path, with their ordering and faults."""

import ctypes
from concurrent import futures

import device
import numpy as np
import pytest
from device_rig import KEYS, STAGED_PATHS, Cache, shown_path
from support import SPEC, chain, damage, eventually, noise, placements, segments

import kvtier
from kvtier import Code, GpuPath, Layout, Outcome, Placement, Plane, Range, Shortfall, Tier
from kvtier import _gpu_staging as gpu_staging
from kvtier._cuda import driver, flags, kernel
from kvtier._cuda.streams import Event

TIMEOUT = 0.3


@pytest.mark.parametrize("allocate", [device.allocate, lambda size: device.map_chunks(3)])
def test_strided_views_of_device_memory_share_segments_with_the_host(
    client, daemon, path, allocate
):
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
    assert (region.gpu, region.route.path) == (kvtier.gpu_uuid(0), path)
    assert shown_path(daemon) == region.route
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
    eventually(lambda: daemon.command("status")["gpu_paths"] == [])


def test_blocks_and_ranges_of_any_size_keep_the_order_of_a_segments_bytes(client, small_batches):
    """Runs that are odd, repeated and longer than the kernel's pieces, in segments that differ."""
    blocks, size = 9, 1 << 20
    planes = [Plane(0, 3, 20001, 20000), Plane(1, 5, 1000, 7, [(3, 200), (2, 50)])]
    contents = [noise(size, seed) for seed in range(2)]
    buffers = [kvtier.DeviceMemory(size) for _ in contents]
    for buffer, content in zip(buffers, contents, strict=True):
        device.upload(buffer.address, content)
    region = client.register(buffers, Layout(blocks, planes))
    ranges = [Range(1, 500_001, 40_000), Range(0, 0, 0), Range(0, 900_000, 1)]
    lists = [[8, 0, 3], [1], [2], [], [7, 4], [6, 5]]
    places = [Placement(at, region, ids, () if ids else ranges) for at, ids in enumerate(lists)]

    def bytes_of(place, memory):
        runs = [(0, 3 + 20001 * block, 20000) for block in place.blocks]
        repeats = [200 * outer + 50 * inner for outer in range(3) for inner in range(2)]
        runs += [(1, 5 + 1000 * block + at, 7) for block in place.blocks for at in repeats]
        return np.concatenate([memory[b][at : at + n] for b, at, n in [*runs, *place.ranges]])

    space, keys = client.open(SPEC), chain(len(places))
    assert client.publish(space, keys, places[::-1]).result().count(Outcome.STORED) == len(keys)
    expected = [bytes_of(place, contents) for place in places]
    lease, back = client.acquire(space, keys), [np.zeros_like(each) for each in expected]
    assert client.restore(lease, segments(back)).complete
    assert all(map(np.array_equal, back, expected))

    for buffer in buffers:
        device.upload(buffer.address, np.zeros(size, np.uint8))
    assert client.load(lease, places[::-1]).result().valid_length == len(keys)
    found = [device.download(buffer.address, size) for buffer in buffers]
    assert all(map(np.array_equal, [bytes_of(place, found) for place in places], expected))
    assert sum(map(np.count_nonzero, found)) == sum(map(len, expected))


@pytest.mark.parametrize("path", STAGED_PATHS)
def test_many_transfers_share_six_areas(client, daemon, small_batches):
    caches = [Cache(client, positions=15) for _ in range(5)]
    for index, cache in enumerate(caches):
        cache.keys = chain(15, str(index))
        cache.content += index
        device.upload(cache.address, np.concatenate([cache.content, 0 * cache.content], axis=1))
    with futures.ThreadPoolExecutor(len(caches)) as pool:
        list(pool.map(Cache.assert_round_trip, caches))
    assert 2 <= daemon.command("status")["regions"] <= 6


def test_a_damaged_segment_shortens_a_load_of_many_batches(client, daemon, small_batches):
    cache = Cache(client, positions=12)
    cache.publish().result()
    daemon.command("flush")
    daemon.kill()
    damage(daemon.ssd_dir, cache.content[0, 5].tobytes())
    daemon.start()
    result = cache.load().result()
    assert (result.valid_length, result.shortfall) == (5, Shortfall.DAMAGED)
    assert np.array_equal(cache.loaded()[:, :5], cache.content[:, :5])
    assert cache.publish().result().outcomes[5] == Outcome.STORED
    assert cache.load().result().valid_length == 12


@pytest.mark.parametrize("with_flags", [True, False])
def test_transfers_come_after_the_work_on_their_stream(client, monkeypatch, with_flags):
    stream, newer = device.new_stream(), noise((3, 8, 4096), seed=1)
    source = device.allocate(newer.size)
    device.upload(source, newer)
    with monkeypatch.context() as patch:
        if not with_flags:
            patch.setattr(flags, "set_up", lambda device: None)
        cache = Cache(client)

    def after_an_overwrite(transfer):
        with device.held_back(stream):
            device.copy(cache.address, source, newer.size, stream, wait=False)
            pending = transfer(stream=stream)
            assert futures.wait([pending], TIMEOUT).not_done
        return pending.result()

    assert after_an_overwrite(cache.publish).count(Outcome.STORED) == 4
    assert after_an_overwrite(cache.load).valid_length == 4
    assert np.array_equal(cache.loaded(stream), newer[:, :4])


def test_a_stream_that_does_not_move_costs_only_its_own_transfers(client, daemon, small_batches):
    cache, stream = Cache(client, positions=12), device.new_stream()
    with device.held_back(stream):
        assert cache.publish(stream=stream, timeout=TIMEOUT).result().count(Outcome.STORED) == 0
        assert client.probe(cache.space, cache.keys).length == 0
        lease = cache.store()
        late = cache.load(lease, stream=stream, timeout=TIMEOUT)
        assert late.result().valid_length == 0
        late.blocks_free.result(20)
        assert not cache.loaded().any()
        waiting = cache.load(lease, stream=stream, timeout=600)
        assert futures.wait([waiting], TIMEOUT).not_done
        assert cache.load(lease).result().valid_length == 12
    assert waiting.result().valid_length == 12


@pytest.mark.parametrize("on_stream", [False, True])
def test_each_layer_is_in_place_once_it_has_been_awaited(client, on_stream):
    cache, stream = Cache(client), device.new_stream()
    load = cache.load(cache.store(), layers=3)
    for layer in range(3):
        assert load.await_layer(layer, stream if on_stream else None)
        assert np.array_equal(cache.loaded(stream)[layer], cache.content[layer])
    assert load.result().valid_length == 4
    assert not cache.load(client.join((7, 0, 4)), layers=3).await_layer(0)


@pytest.mark.parametrize("path", [GpuPath.DIRECT])
@pytest.mark.parametrize("ending", ["kill", "timeout", "cancel", "close"])
def test_no_stream_ever_waits_for_a_layer(client, daemon, switched, ending):
    cache, stream = Cache(client), device.new_stream()
    with switched("stall", daemon.pid), futures.ThreadPoolExecutor() as pool:
        load = cache.load(cache.store(), layers=3, timeout=3 if ending == "timeout" else 60)
        awaited = pool.submit(load.await_layer, 0, stream)
        assert futures.wait([awaited], TIMEOUT).not_done
        eventually(Event(driver.devices()[0], stream).is_done)
        daemon.freeze()
        endings = {"kill": daemon.kill, "timeout": load.result, "cancel": load.cancel}
        endings.get(ending, client.close)()
        assert awaited.result(20) is False and load.result().valid_length == 0
        daemon.kill()
    load.blocks_free.result(20)


@pytest.mark.parametrize("path", STAGED_PATHS)
@pytest.mark.parametrize("ending", ["thaw", "start"])
def test_a_frozen_daemon_keeps_only_the_areas_of_a_staged_load(
    client, daemon, small_batches, ending
):
    cache = Cache(client, positions=12)
    cache.assert_round_trip()
    device.upload(cache.address, np.zeros(cache.shape, np.uint8))
    daemon.command("flush")
    lease = client.acquire(cache.space, cache.keys)
    daemon.freeze()
    for _ in range(2):  # The second finds no free area.
        load = cache.load(lease, layers=3, timeout=TIMEOUT)
        assert not load.await_layer(0, device.new_stream())
        assert load.result().error.code == Code.DEADLINE_EXCEEDED and load.blocks_free.done()
    getattr(daemon, ending)()
    eventually(lambda: daemon.command("status")["loads"] == 0)
    assert not cache.loaded().any()
    assert cache.load().result().valid_length == 12
    assert np.array_equal(cache.loaded(), cache.content)


@pytest.mark.parametrize("path", STAGED_PATHS)
def test_blocks_are_free_only_once_the_clients_own_copies_have_ended(client):
    cache = Cache(client)
    lease, queued = cache.store(), futures.Future()
    own = gpu_staging._stream(driver.devices()[0], True)
    launch = kernel.CopyKernel.launch
    with pytest.MonkeyPatch.context() as patch, device.held_back(own.handle):
        patch.setattr(kernel.CopyKernel, "launch", lambda *all: queued.set_result(launch(*all)))
        load = cache.load(lease)
        queued.result(20)
        load.cancel()
        assert load.result().error.code == Code.CANCELLED
        assert "still in use" in str(cache.region.unregister(TIMEOUT))
        assert not load.blocks_free.done()
    load.blocks_free.result(20)
    assert cache.region.unregister() is None


def test_a_source_that_was_abandoned_is_never_stored(client, daemon):
    cache, stream = Cache(client), device.new_stream()
    with device.held_back(stream), cache.publish(stream=stream) as publish:
        assert futures.wait([publish], TIMEOUT).not_done
    assert publish.result().outcomes == (Outcome.ABANDONED,) * 4
    eventually(lambda: daemon.command("status")["holds"] == 0)
    assert client.probe(cache.space, KEYS).length == 0


def test_places_and_layouts_outside_the_memory_are_refused(client):
    cache = Cache(client)
    lease, region = cache.store(), cache.region
    on_host = client.register([kvtier.SharedMemory(3 * 4096)])
    wrong = [
        (Code.OUT_OF_RANGE, Placement(1, region, [8])),
        (Code.OUT_OF_RANGE, Placement(1, region, ranges=[Range(2, 5 * 4096 + 1, 3 * 4096)])),
        (Code.OUT_OF_RANGE, Placement(1, region, ranges=[Range(0, 2**64 - 1, 3 * 4096)])),
        (Code.INVALID_ARGUMENT, Placement(1, region, ranges=[Range(3, 0, 3 * 4096)])),
        (Code.INVALID_ARGUMENT, Placement(1, region, [5], [Range(0, 0, 1)])),
        (Code.INVALID_ARGUMENT, Placement(1, region)),
        (Code.INVALID_ARGUMENT, Placement(1, on_host, ranges=[Range(0, 0, 3 * 4096)])),
    ]
    for code, place in wrong:
        load = client.load(lease, [cache.targets[0], place])
        assert load.result().error.code == code and load.blocks_free.done(), place
        publish = client.publish(cache.space, chain(2, "new"), [cache.sources[0], place])
        assert publish.result().error.code == code, place
    assert not cache.loaded().any()

    buffer = [kvtier.DeviceMemory(8192)]
    for layout in (
        Layout(3, [Plane(0, 0, 4096, 4096)]),
        Layout(1, [Plane(0, 0, 0, 4096, [(2, 4097)])]),
        Layout(2, [Plane(0, 0, 1, 2)]),
        Layout(1, [Plane(1, 0, 1, 1)]),
        Layout(1, [Plane(0, 0, 1, 1, [(0, 1)])]),
        Layout(0, [Plane(0, 0, 1, 1)]),
    ):
        with pytest.raises(kvtier.CacheError, match="layout"):
            client.register(buffer, layout)
    with pytest.raises(kvtier.CacheError, match="outside their allocation"):
        client.register([device.DeviceArray(device.allocate(4096), (1 << 30,))])


def test_memory_that_was_replaced_is_refused(client):
    cache = Cache(client, allocate=lambda size: device.map_chunks(1))
    device.map_chunks(1, address=cache.address)
    assert "replaced" in str(cache.publish().result().error)


def test_the_gpu_tier_counts_for_its_own_gpu_and_can_be_viewed_in_place(start):
    daemon = start("--gpu", "16MiB", "--share-gpu-pool", "on")
    with kvtier.Client(daemon.runtime_dir) as client, kvtier.Client(daemon.runtime_dir) as other:
        cache = Cache(client)
        cache.assert_round_trip()
        eventually(lambda: client.probe(cache.space, KEYS).positions_in(Tier.GPU) == 4)
        for devices, positions in (([], 0), ([kvtier.gpu_uuid(1)], 0), ([cache.region.gpu], 4)):
            probed = other.probe(cache.space, KEYS, devices=devices)
            leased = other.acquire(cache.space, KEYS, devices=devices).hit
            assert probed.positions_in(Tier.GPU) == leased.positions_in(Tier.GPU) == positions
        with client.view(client.acquire(cache.space, KEYS), gpu=True) as view:
            (piece,) = view.segments[2].pieces
            found = device.download(piece.__cuda_array_interface__["data"][0], (3, 4096))
    assert view.held and np.array_equal(found, cache.content[:, 2])


def test_a_flag_is_reused_only_after_it_has_reached_its_value(monkeypatch):
    gpu, stream = driver.devices()[0], device.new_stream()
    monkeypatch.setattr(flags, "_WORDS", 2)
    monkeypatch.setattr(flags, "_table", None)
    flags.set_up(gpu)
    with device.held_back(stream):
        assert [flags.raised_by(gpu, stream) for _ in range(3)] == [(0, 1), (1, 1), None]
    assert flags.raised_by(gpu, stream) == (0, 2)
    eventually(Event(gpu, stream).is_done)


def test_the_client_relaxes_the_capture_mode_only_during_its_own_calls():
    def mode():
        found = ctypes.c_int()
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(found))
        driver.call("cuThreadExchangeStreamCaptureMode", ctypes.byref(ctypes.c_int(found.value)))
        return found.value

    with driver.devices()[0].current():
        assert mode() == 2
    assert mode() == 0
