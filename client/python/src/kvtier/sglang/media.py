"""Makes the keys of a prompt's media depend on their content.

SGLang 0.5 takes a hash that an API caller sends in `mm_hashes` as the media's own, and derives the
keys from it. SGLang 1.0 gives every item an `identity` from its content, and needs none of this.
"""

import hashlib
from collections.abc import Callable
from typing import Any

from sglang.srt.managers.mm_utils import hash_feature


def bind_ids_to_content(convert: Callable[..., Any], output: Any, **options: Any) -> Any:
    """Wraps the scheduler's reading of a request's media, where it hashes those without a hash."""
    named = [item for item in output.mm_items if (item.hash, item.pad_value) != (None, None)]
    inputs = convert(output, **options)
    unproven = [item for item in named if item.identity is None and _content(item) is not None]
    for item in unproven:
        digest = hashlib.sha256(f"{item.hash} {hash_feature(_content(item))}".encode()).digest()
        item.set_hash(int.from_bytes(digest[:8], "big"))
    if unproven:
        padded = inputs.padded_input_ids
        inputs.padded_input_ids = output.build_padded_input_ids(padded, inputs.mm_items)
    return inputs


def _content(item: Any) -> Any:
    return item.precomputed_embeddings if item.feature is None else item.feature
