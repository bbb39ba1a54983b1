"""Which of a request's blocks go with which segment. No I/O and no state."""

from collections.abc import Iterable, Sequence

from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvtier import HitRule
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.messages import SegmentBlocks

BlockTables = Sequence[Sequence[KVCacheBlock]]

UNWANTED = -1
"""Stands for a block of a segment that the request has already, or will never read."""


def plan_load(
    geometry: Geometry, tables: BlockTables, local_tokens: int, end_tokens: int, length: int
) -> list[SegmentBlocks]:
    """Fills the blocks for the tokens from `local_tokens` to `end_tokens`, from a hit of `length`.

    Empty if the hit does not cover every one of them. Blocks of the local hit are never targets,
    because other requests are reading them.
    """
    segments = []
    have = local_tokens // geometry.tokens_per_segment
    for group, (shape, table) in enumerate(zip(geometry.groups, tables, strict=True)):
        first, end = (
            local_tokens // shape.tokens_per_block,
            -(-end_tokens // shape.tokens_per_block),
        )
        unfilled = {i: table[i].block_id for i in range(first, end) if not table[i].is_null}
        for position in shape.positions_to_load(have, length):
            blocks = [unfilled.pop(index, UNWANTED) for index in shape.block_indices(position)]
            if max(blocks) != UNWANTED:
                segments.append((position, group, blocks))
        if unfilled:
            return []
    return segments


def plan_attention_save(
    geometry: Geometry, tables: BlockTables, positions: range
) -> list[SegmentBlocks]:
    """Leaves out the segments of a window that vLLM has dropped blocks of."""
    segments = []
    for group, (shape, table) in enumerate(zip(geometry.groups, tables, strict=True)):
        if shape.group.rule == HitRule.SNAPSHOT:
            continue
        for position in positions:
            indices = shape.block_indices(position)
            ids = [b.block_id for b in table[indices.start : indices.stop] if not b.is_null]
            if len(ids) == shape.blocks_per_segment:
                segments.append((position, group, ids))
    return segments


def plan_snapshot_save(
    geometry: Geometry, offers: Iterable[tuple[int, int, int]], positions: range
) -> list[SegmentBlocks]:
    """Recurrent state moves between blocks, so only vLLM's offers say which holds what."""
    segments = {}
    for group, block, tokens in offers:
        length, rest = divmod(tokens, geometry.tokens_per_segment)
        if not rest and length - 1 in positions:
            segments[length, group] = (length - 1, group, [block])
    return list(segments.values())
