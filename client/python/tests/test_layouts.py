import itertools
import tempfile

import numpy as np
import pytest
import torch
from support import SPEC, chain, noise

import kvtier
from kvtier import Placement, Segment


def test_every_axis_order_round_trips_and_leaves_other_bytes_alone(client):
    """The cache is [layer, kv, block, head, token], laid out in all orders inside a guard."""
    space, sizes = client.open(SPEC), (2, 2, 5, 3, 4)
    for order in itertools.permutations(range(5)):
        raw = kvtier.shared_array([sizes[axis] + (axis == 4) for axis in order], np.uint16)
        cache = raw.transpose(np.argsort(order))[..., 1:]
        cache[:, :, [3, 0]] = content = noise((2, 2, 2, 3, 4))
        keys = chain(1, str(order))
        with client.register_paged(list(cache), block_axis=1) as region:
            client.publish(space, keys, [Placement(0, region, [3, 0])]).result()
            raw[...] = 0
            lease = client.acquire(space, keys)
            assert client.load(lease, [Placement(0, region, [1, 4])]).result().complete, order
        assert np.array_equal(cache[:, :, [1, 4]], content), order
        assert np.count_nonzero(raw) == content.size, order

        flat = np.zeros((2, 2, 2, 3, 4), np.uint16)
        assert client.restore(lease, [Segment(0, flat)]).complete
        assert np.array_equal(flat, content.transpose(0, 2, 1, 3, 4)), order


def test_torch_tensors_of_different_buffers_dtypes_and_block_axes_make_one_region(client):
    packed = kvtier.shared_tensor((7, 6, 2, 16), torch.bfloat16)[1:]
    split = kvtier.shared_tensor((2, 6, 16), torch.float32)
    packed[2], split[:, 2] = torch.randn(6, 2, 16), torch.randn(2, 16)
    space, region = client.open(SPEC), client.register_paged([packed, split], [0, -2])
    client.publish(space, chain(1), [Placement(0, region, [2])]).result()
    client.load(client.acquire(space, chain(1)), [Placement(0, region, [5])]).result()
    assert torch.equal(packed[5], packed[2]) and torch.equal(split[:, 5], split[:, 2])
    assert region.layout.planes[0][1:] == (384, 384, 384, ())
    assert region.layout.planes[1][1:] == (0, 64, 64, (kvtier.Stride(2, 384),))


def test_memory_that_cannot_be_a_region_is_refused_with_the_remedy(client):
    shared = kvtier.shared_array((4, 8), np.uint8)
    with pytest.raises(ValueError, match=r"tensors\[1\] is not in shared memory.*shared_tensor"):
        client.register_paged([shared, torch.zeros(4, 8)])
    with pytest.raises(ValueError, match=r"\[2, 4\] blocks"):
        client.register_paged([shared, shared[:2]])
    for view in (shared[::-1], np.broadcast_to(shared[:, None], (4, 2, 8))):
        with pytest.raises(ValueError, match="overlap or go backwards"):
            client.register_paged([view])
    with pytest.raises(ValueError, match="read-only"):
        client.register_paged([np.broadcast_to(shared, (4, 8))])
    with tempfile.TemporaryFile() as file, pytest.raises(ValueError, match="F_SEAL"):
        client.register([file.fileno()])
    with pytest.raises(kvtier.CacheError, match="outside buffer 0"):
        client.register([kvtier.SharedMemory(8)], kvtier.Layout(2, [kvtier.Plane(0, 0, 8, 8)]))
