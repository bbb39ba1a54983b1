import asyncio
import pickle

import numpy as np
import pytest
import torch
from support import SPEC, chain, eventually, noise, placements, segments

import kvtier
from kvtier import Outcome, Placement, Range, Segment, Tier

KEYS = chain(4)
DATA = noise((4, 8192))


@pytest.fixture
def space(client):
    space = client.open(SPEC)
    assert client.store(space, KEYS, segments(DATA)).count(Outcome.STORED) == 4
    return space


@pytest.fixture(params=["view", "staging", "inline"])
def path(request, start_daemon):
    """A daemon, a client, and the options that make restore and store take one path."""
    view = "off" if request.param == "staging" else "on"
    daemon = start_daemon("--ram", "128MiB", "--ssd", "128MiB", "--arena-view", view)
    with kvtier.Client(daemon.runtime_dir) as client:
        yield daemon, client, {"inline": request.param == "inline"}


def test_a_published_prefix_loads_into_other_blocks(client):
    pages = kvtier.shared_array((9, 8192), np.uint8)
    pages[:4] = DATA
    space = client.open(SPEC)
    with client.register_paged([pages]) as region:
        published = client.publish(space, KEYS, placements(region, range(4))).result()
        again = client.publish(space, KEYS, placements(region, range(4))).result()
        with client.acquire(space, chain(6)) as lease:
            load = client.load(lease, placements(region, [8, 6, 7, 5]), progress=True)
            result = load.result()
    assert published.outcomes == (Outcome.STORED,) * 4
    assert again.outcomes == (Outcome.DUPLICATE,) * 4
    assert lease.hit.tiers == (kvtier.TierRun(Tier.RAM, 4),)
    assert lease.declined == kvtier.Decline.NONE
    assert (result.valid_length, load.copied_length, result.complete) == (4, 4, True)
    assert result.timings["import"] > 0
    assert load.blocks_free.done()
    assert np.array_equal(pages[[8, 6, 7, 5]], DATA)
    assert not pages[4].any()


def test_ranges_scatter_a_segment_over_buffers(client, space):
    first, second = kvtier.SharedMemory(8192), kvtier.SharedMemory(8192)
    region = client.register([first, second.fileno()])
    ranges = [Range(1, 100, 8000), Range(0, 7, 192)]
    lease = client.acquire(space, KEYS, have=3)
    assert client.load(lease, [Placement(3, region, ranges=ranges)]).result().valid_length == 4
    assert np.array_equal(np.concatenate([second.bytes[100:8100], first.bytes[7:199]]), DATA[3])


def test_private_memory_of_several_batches_comes_back_exactly(path):
    _, client, options = path
    space, keys, data = client.open(SPEC), chain(12), noise((12, (4 << 20) + 5))
    assert client.store(space, keys[:1], segments(data[:1]), **options).error is None
    stored = client.store(space, keys, segments(data)[::-1], **options)
    assert stored.outcomes == (Outcome.STORED,) * 11 + (Outcome.DUPLICATE,)
    back = np.zeros_like(data)
    result = client.restore(client.acquire(space, keys), segments(back)[::-1], **options)
    assert (result.valid_length, result.complete) == (12, True)
    assert np.array_equal(back, data)


def test_a_store_that_is_larger_than_ram_keeps_its_head(start_daemon):
    with kvtier.Client(start_daemon("--ram", "48MiB").runtime_dir) as client:
        space, keys, row = client.open(SPEC), chain(32), noise(4 << 20)
        outcomes = client.store(space, keys, segments([row] * 32)).outcomes
        kept = client.probe(space, keys).length
    assert 8 < kept <= 12
    assert outcomes == (Outcome.STORED,) * kept + (Outcome.NO_ROOM,) * (32 - kept)


def test_strided_arrays_tensors_and_buffers_travel_in_index_order(path):
    _, client, options = path
    space = client.open(SPEC)
    tensor = torch.randn(3, 600, 700).bfloat16()[:, 100:].transpose(0, 2)
    array = noise((40, 50)).view(np.int16).T
    assert (
        client.store(space, KEYS, [Segment(0, [b"head", tensor, array])], **options).error is None
    )
    expected = b"head" + tensor.contiguous().view(torch.uint8).numpy().tobytes() + array.tobytes()

    flat = bytearray(len(expected))
    with torch.inference_mode():
        guarded = torch.zeros(701, 500, 4, dtype=torch.bfloat16)
    parts = [bytearray(4), guarded[1:, :, :3], np.zeros((40, 25), np.int16).T]
    lease = client.acquire(space, KEYS)
    for target in (flat, parts):
        assert client.restore(lease, [Segment(0, target)], **options).complete
    assert flat == expected
    assert torch.equal(parts[1], tensor) and np.array_equal(parts[2], array)
    assert not guarded[0].any() and not guarded[:, :, 3].any()


def test_a_target_that_is_read_only_is_refused(client, space):
    with pytest.raises(ValueError, match="read-only"):
        client.restore(client.acquire(space, KEYS), [Segment(0, bytes(8192))])


def test_a_hit_needs_every_shard_and_group(client, daemon):
    window = kvtier.Group(kvtier.HitRule.TRAILING_WINDOW, window_segments=1)
    groups = [kvtier.Group(replicated=True), window]
    spec = kvtier.NamespaceSpec(model="m", tokens_per_segment=1, groups=groups, tensor_parallel=2)
    space, tails = client.open(spec), noise((2, 100), seed=1)
    client.store(space, KEYS, [*segments(DATA), Segment(3, tails[0], group=1)], shard=0)
    assert client.probe(space, KEYS).length == 0
    client.store(space, KEYS, [Segment(3, tails[1], group=1)], shard=1)

    with client.acquire(space, KEYS) as lease, kvtier.Client(daemon.runtime_dir) as rank:
        joined = rank.join(pickle.loads(pickle.dumps(lease.token)))
        back, tail = np.zeros_like(DATA), np.zeros(100, np.uint8)
        result = rank.restore(joined, [*segments(back), Segment(3, tail, group=1)], shard=1)
        assert not joined.release()
        assert lease.release()
    assert result.valid_length == 4
    assert np.array_equal(back, DATA) and np.array_equal(tail, tails[1])


def test_a_repeated_request_shares_one_lease_that_ends_with_its_last_handle(client, daemon, space):
    first = client.acquire(space, KEYS, request_id="r")
    second = client.acquire(space, KEYS, request_id="r")
    assert first.token == second.token
    del first
    assert client.restore(second, segments(np.zeros_like(DATA))).complete
    assert daemon.command("status")["leases"] == 1
    del second
    eventually(lambda: daemon.command("status")["leases"] == 0)


def test_a_background_release_does_not_end_the_next_lease_of_its_request(client, space):
    for _ in range(100):
        with client.acquire(space, KEYS, request_id="r") as lease:
            assert client.restore(lease, [Segment(0, bytearray(8192))]).complete


def test_a_region_is_unregistered_with_its_last_reference(client, daemon, space):
    before = daemon.command("status")["regions"]
    region = client.register([kvtier.SharedMemory(4096)])
    assert daemon.command("status")["regions"] == before + 1
    del region
    eventually(lambda: daemon.command("status")["regions"] == before)
    with client.register_paged([kvtier.shared_array((4, 8192), np.uint8)]) as region:
        pass
    load = client.load(client.acquire(space, KEYS), placements(region, range(4)))
    assert "unregistered" in str(load.result().error)
    assert load.blocks_free.done()


def test_futures_work_with_asyncio(client, space):
    region = client.register_paged([kvtier.shared_array((4, 8192), np.uint8)])

    async def load():
        lease = client.acquire(space, KEYS)
        return await asyncio.wrap_future(client.load(lease, placements(region, range(4))))

    assert asyncio.run(load()).valid_length == 4


def test_a_report_is_taken_and_an_absurd_one_is_refused(client, space):
    report = kvtier.RequestReport(prefill_seconds=0.5, prefill_tokens=64, namespace=space)
    assert client.report(report) is None
    assert "ttft_seconds" in str(client.report(kvtier.RequestReport(ttft_seconds=-1)))
