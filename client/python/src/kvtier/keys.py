"""Keys for prompts. An engine with hashes of its own passes those instead."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from kvtier._digest import Field, as_bytes, digest_fields

TOKEN_HASH_SCHEME = "kvtier-sha256-v1"
"""The name of `hash_tokens`' scheme, for `NamespaceSpec.hash_scheme`."""


class Media(NamedTuple):
    """An image or other input behind the placeholder tokens that start at `offset`."""

    offset: int
    digest: bytes | str


def hash_tokens(
    tokens: npt.ArrayLike,
    tokens_per_segment: int,
    *,
    adapter: bytes | str = b"",
    salt: bytes | str = b"",
    media: Iterable[Media] = (),
) -> list[bytes]:
    """One 32-byte key for each whole segment of `tokens`; see docs/reference/protocol.md.

    `adapter` is a digest of its content and scale. A name is not enough: it can be reloaded.
    """
    if tokens_per_segment < 1:
        raise ValueError(f"tokens_per_segment is {tokens_per_segment}; it must be at least 1")
    packed = _pack(tokens)
    media_fields: defaultdict[int, list[Field]] = defaultdict(list)
    for offset, digest in sorted((item.offset, as_bytes(item.digest)) for item in media):
        if offset < 0:
            raise ValueError(f"a media offset is {offset}; count it from the prompt's start")
        media_fields[offset // tokens_per_segment] += [("media_offset", offset), ("media", digest)]

    key = digest_fields([("scheme", TOKEN_HASH_SCHEME), ("adapter", adapter), ("salt", salt)])
    keys = []
    step = 4 * tokens_per_segment
    for position in range(len(packed) // step):
        segment = packed[position * step : (position + 1) * step]
        key = digest_fields([("parent", key), ("tokens", segment), *media_fields.get(position, ())])
        keys.append(key)
    return keys


def _pack(tokens: npt.ArrayLike) -> bytes:
    array = np.asarray(tokens)
    if array.ndim != 1:
        raise ValueError(f"tokens has the shape {array.shape}; pass one prompt's token ids")
    if array.size and (array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= 2**32):
        raise ValueError(f"tokens of type {array.dtype} must be integers from 0 to 2**32 - 1")
    return array.astype("<u4").tobytes()
