"""The checksum of weights. The products, which a GPU would take, give the same values on a CPU."""

import pytest
import torch

from kvtier._engines import checksum

METHODS = [checksum.by_hashing, checksum.by_products]


def weights(dtype):
    """A matrix of several tiles and a rest, its twin, a vector, and a slice that is not aligned."""
    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn((2, 130, 1024), generator=generator).to(dtype)
    return [first, second, first[0].clone(), second.flatten()[1:70000].clone()[1:]]


def swap(first, second):
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)


def add_to_bits(matrix, *edits):
    for row, column, amount in edits:
        matrix.view(torch.int16)[row, column] += amount


EDITS = {
    "two elements swap": lambda w: swap(w[0][5, 8], w[0][5, 12]),
    "two rows swap": lambda w: swap(w[0][3], w[0][67]),
    "two columns swap": lambda w: swap(w[0][:, 0], w[0][:, 512]),
    "two tiles swap": lambda w: swap(w[0][:32], w[0][32:64]),
    "two tensors swap": lambda w: swap(w[0], w[1]),
    "the rows after the last tile swap": lambda w: swap(w[0][128], w[0][129]),
    "a vector is reversed": lambda w: w[2].copy_(w[2].flip(0)),
    "an unaligned tensor is rotated": lambda w: w[3].copy_(w[3].roll(4)),
    "two signs flip": lambda w: w[0][1, 3:8:4].neg_(),
    "every sign flips": lambda w: w[1].neg_(),
    "one step up and one down": lambda w: add_to_bits(w[0], (0, 0, 1), (64, 0, -1)),
    "every row and column keeps its sum": lambda w: add_to_bits(
        w[0], (0, 0, 1), (0, 4, -1), (1, 0, -1), (1, 4, 1)
    ),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_keeps_sums_changes_the_checksum(method, edit):
    for dtype in (torch.float32, torch.bfloat16):
        tensors = weights(dtype)
        EDITS[edit](tensors)
        assert method(tensors) != method(weights(dtype))


@pytest.mark.parametrize("method", METHODS)
def test_equal_values_give_an_equal_checksum_whatever_their_address_and_strides(method):
    tensors = weights(torch.bfloat16)
    moved = [tensors[0].t().contiguous().t(), *(each.clone() for each in tensors[1:])]
    assert method(moved) == method(tensors)


def test_the_hash_is_the_same_on_any_number_of_threads(monkeypatch):
    tensors, found = weights(torch.float32) * 5, set()
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        found.add(checksum.by_hashing(tensors))
    assert len(found) == 1


def test_folded_products_still_depend_on_every_tensor(monkeypatch):
    monkeypatch.setattr(checksum, "_MOST_PENDING_BYTES", 100_000)
    tensors = [torch.zeros(1 << 20, dtype=torch.int8) for _ in range(6)]
    seen = {checksum.by_products(tensors)}
    for tensor in tensors:
        tensor[12345] = 1
        seen.add(checksum.by_products(tensors))
        tensor[12345] = 0
    assert len(seen) == 7
    assert max(map(len, seen)) < 100_000
