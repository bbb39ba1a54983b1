"""How vLLM's groups and blocks map onto kvtier's groups and segments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvtier import Group, HitRule
from kvtier.vllm.cache_groups import CacheGroup, groups_of

_USUAL_TOKENS_PER_SEGMENT = 256


@dataclass(frozen=True)
class GroupGeometry:
    group: Group
    """Without `replicated`, which only the ranks know."""
    tokens_per_block: int
    blocks_per_position: int
    blocks_per_segment: int
    """Fewer than `blocks_per_position` if a hit reads only the last ones."""

    def block_indices(self, position: int) -> range:
        """Where a request's block table has that position's segment."""
        end = (position + 1) * self.blocks_per_position
        return range(end - self.blocks_per_segment, end)

    def positions_to_load(self, have: int, length: int) -> range:
        if self.group.rule == HitRule.EVERY_SEGMENT:
            return range(have, length)
        return range(max(have, length - (self.group.window_segments or 1)), length)


class Geometry:
    """The same on every rank. Raises ValueError for a cache that cannot be restored exactly."""

    def __init__(self, cache: KVCacheConfig, wanted_tokens: int | None) -> None:
        if not cache.kv_cache_groups or not cache.hash_block_size:
            raise ValueError("this model has no KV cache; run it without kvtier")
        groups = groups_of(cache)
        self.tokens_per_segment = _tokens_per_segment(groups, wanted_tokens)
        self.hashes_per_segment: int = self.tokens_per_segment // cache.hash_block_size
        self.groups = [_map_group(each, self.tokens_per_segment) for each in groups]


def _tokens_per_segment(groups: Sequence[CacheGroup], wanted: int | None) -> int:
    unit = math.lcm(*(group.block_size for group in groups))
    is_recurrent = any(group.manager is MambaManager for group in groups)
    if wanted is None:
        return unit if is_recurrent else unit * math.ceil(_USUAL_TOKENS_PER_SEGMENT / unit)
    if is_recurrent and wanted != unit:
        raise ValueError(
            f"kvtier's tokens_per_segment is {wanted}, but vLLM keeps recurrent state at the end "
            f"of a prompt's last block of {unit} tokens; leave the setting out"
        )
    if wanted % unit:
        raise ValueError(f"kvtier's tokens_per_segment is {wanted}; use a multiple of {unit}")
    return wanted


def _map_group(group: CacheGroup, tokens_per_segment: int) -> GroupGeometry:
    blocks = tokens_per_segment // group.block_size

    def window(tokens: int) -> GroupGeometry:
        needed = max(1, math.ceil(tokens / group.block_size))
        rule = Group(HitRule.TRAILING_WINDOW, math.ceil(needed / blocks))
        return GroupGeometry(rule, group.block_size, blocks, min(needed, blocks))

    # Subclasses keep other blocks than their parents do, so the class must match exactly.
    if group.is_transferable:
        if group.manager is FullAttentionManager:
            return GroupGeometry(Group(), group.block_size, blocks, blocks)
        if group.manager is SlidingWindowManager:
            return window(group.window_tokens)
        if group.manager is ChunkedLocalAttentionManager:
            return window(group.policy.attention_chunk_size)
        if group.manager is MambaManager:
            if not group.keeps_snapshots:
                raise ValueError(
                    "vLLM keeps no recurrent state for kvtier to save without prefix caching; "
                    "pass --enable-prefix-caching"
                )
            return GroupGeometry(Group(HitRule.SNAPSHOT), group.block_size, blocks, 1)
    raise ValueError(
        f"kvtier cannot restore the cache of {group.manager.__name__} with {group.policy} exactly; "
        "run this model without kvtier"
    )
