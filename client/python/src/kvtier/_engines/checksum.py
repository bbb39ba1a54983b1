"""A checksum of tensors that reads them once, where they lie, as a decode step does.

It depends on every bit and on its place, so it notices swaps and edits that cancel, which sums do
not. It is for noticing a change within one process: its value depends on the device.

Host memory is hashed with XXH3. torch has no such hash for a GPU, but it has an exact product of
int8 matrices. There each row of bytes is multiplied by 16 random vectors. A changed row keeps one
such product with a probability of at most 1/256, and so all of them with at most 2**-128.
"""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

_PART_BYTES = 64 << 20
# cuBLAS wants more than 16 rows, aligned to 16 bytes. No product of a row overflows an int32.
_ROW_BYTES = 2048
_TILE_BYTES = 32 * _ROW_BYTES
_ALIGNMENT = 16
_VECTORS = 16
_MOST_PENDING_BYTES = 16 << 20


def checksum(tensors: Iterable[torch.Tensor]) -> bytes:
    """Of the tensors' bytes in index order. Their names, types and shapes are not part of it."""
    by_device = defaultdict(list)
    for tensor in tensors:
        by_device[tensor.device].append(tensor)
    hasher = hashlib.sha256()
    for device, members in by_device.items():
        multiplies = device.type != "cpu" and has_int8_products(device)
        hasher.update((by_products if multiplies else by_hashing)(members))
    return hasher.digest()


def flat_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.int8)


def by_hashing(tensors: Sequence[torch.Tensor]) -> bytes:
    import xxhash  # Here, because a model on a GPU does without it.

    digests, waiting = [b""] * len(tensors), iter(range(len(tensors)))

    def hash_waiting() -> None:
        for number in waiting:
            flat, hasher = flat_bytes(tensors[number]), xxhash.xxh3_128()
            for part in (flat,) if flat.is_cpu else flat.split(_PART_BYTES):
                hasher.update(part.cpu().numpy().data)
            digests[number] = hasher.digest()

    # One task for each thread: a task for each tensor takes longer than hashing a small tensor.
    with ThreadPoolExecutor(threads := torch.get_num_threads()) as pool:
        helpers = [pool.submit(hash_waiting) for _ in range(threads - 1)]
        hash_waiting()
    for helper in helpers:
        helper.result()
    return b"".join(digests)


def by_products(tensors: Sequence[torch.Tensor]) -> bytes:
    """Launches about one kernel for each tensor, and waits for the device once."""
    folded: list[torch.Tensor] = []
    pending: list[torch.Tensor] = []
    pending_bytes = 0
    for tensor in tensors:
        if pending_bytes > _MOST_PENDING_BYTES:
            folded.append(_fold(pending))
            pending, pending_bytes = [], 0
        shrunk = _shrink(flat_bytes(tensor), level=0)
        pending += shrunk
        pending_bytes += sum(part.numel() for part in shrunk)
    return torch.cat([*folded, _fold(pending)]).cpu().numpy().tobytes()


@functools.cache
def has_int8_products(device: torch.device) -> bool:
    """GPUs before Volta have none, and neither have some other kinds of device."""
    tile = _random_bytes(_TILE_BYTES, seed=0)
    try:
        return by_products([tile.to(device)]) == by_products([tile])
    except RuntimeError:
        return False


def _fold(parts: list[torch.Tensor]) -> torch.Tensor:
    flat, level = torch.cat(parts), 1
    while flat.numel() >= _TILE_BYTES:
        flat, level = torch.cat(_shrink(flat, level)), level + 1
    return flat


def _shrink(flat: torch.Tensor, level: int) -> list[torch.Tensor]:
    """The products of the whole tiles, which have 1/32 of their size, and the rest as it is."""
    whole = flat.numel() // _TILE_BYTES * _TILE_BYTES
    if not whole:
        return [flat]
    rows = flat[:whole].view(-1, _ROW_BYTES)
    if rows.data_ptr() % _ALIGNMENT:
        rows = rows.clone()
    products = torch._int_mm(rows, _vectors(flat.device, level))
    return [products.view(-1).view(torch.int8), flat[whole:]]


@functools.cache
def _vectors(device: torch.device, level: int) -> torch.Tensor:
    """In columns, which is the order that cuBLAS takes on every GPU."""
    values = _random_bytes(_VECTORS * _ROW_BYTES, seed=level + 1)
    return values.view(_VECTORS, _ROW_BYTES).to(device).t()


def _random_bytes(count: int, seed: int) -> torch.Tensor:
    """Leaves torch's own generator alone, which the caller's sampling depends on."""
    stream = hashlib.shake_128(bytes([seed])).digest(count)
    return torch.frombuffer(bytearray(stream), dtype=torch.int8)
