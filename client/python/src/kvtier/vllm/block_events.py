"""Turns a segment's arrival in a medium, or its departure, into vLLM's events about blocks."""

from collections import Counter, defaultdict

from vllm.distributed.kv_events import BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import BlockHash, ExternalBlockHash, maybe_convert_block_hash

from kvtier.vllm.notes import Note

_DYNAMOS_SALT = "dynamo-cache-salt:"
"""Dynamo puts this before a request's salt, and takes no other text in an event for one."""


class SaltedBlockStored(BlockStored, tag="BlockStored"):  # type: ignore[call-arg, misc, unused-ignore]
    """vLLM names a salt only in a prompt's first block. Dynamo then passes it on from parent to
    child, but forgets a parent's salt when that block leaves any medium. It also reads this field.
    """

    cache_salt: str | None = None


class BlockEvents:
    """Segments whose prompts part in the middle share their first blocks. A router is told of such
    a block once, and of its removal only when the last of those segments has gone.
    """

    def __init__(self, group: int, tokens_per_block: int, kind: str, window: int | None) -> None:
        """`kind` and `window` are what vLLM's own events say of that cache group."""
        self._group, self._tokens_per_block = group, tokens_per_block
        self._kind, self._window = kind, window
        self._segments_by_block = defaultdict[str, Counter[int]](Counter)
        self._events: list[KVCacheEvent] = []

    def add(self, note: Note, medium: str) -> None:
        counts, blocks = self._segments_by_block[medium], list(map(hash, note.hashes))
        first = sum(block in counts for block in blocks)
        counts.update(blocks)
        if first == len(blocks):
            return
        parent = note.hashes[first - 1] if first else note.parent_hash
        salt = note.salt or ""
        event = (SaltedBlockStored if salt.startswith(_DYNAMOS_SALT) else BlockStored)(
            block_hashes=[_external(each) for each in note.hashes[first:]],
            parent_block_hash=_external(parent) if parent else None,
            token_ids=note.tokens[first * self._tokens_per_block :],
            block_size=self._tokens_per_block,
            lora_id=None,  # It is deprecated, and another engine's would mean nothing here.
            medium=medium,
            lora_name=note.lora.name if note.lora else None,
            extra_keys=note.extra_keys and note.extra_keys[first:],
            group_idx=self._group,
            kv_cache_spec_kind=self._kind,
            kv_cache_spec_sliding_window=self._window,
            lookahead_token_ids=note.lookaheads and note.lookaheads[first:],
        )
        if isinstance(event, SaltedBlockStored):
            event.cache_salt = salt.removeprefix(_DYNAMOS_SALT)
        self._events.append(event)

    def remove(self, note: Note, medium: str) -> None:
        counts, gone = self._segments_by_block[medium], []
        for each in reversed(note.hashes):
            counts[hash(each)] -= 1
            if not counts[hash(each)]:
                del counts[hash(each)]
                gone.append(_external(each))
        if gone:
            self._events.append(BlockRemoved(gone, medium, group_idx=self._group))

    def forget(self) -> None:
        """For when the routers have."""
        self._segments_by_block.clear()

    def take(self) -> list[KVCacheEvent]:
        events, self._events = self._events, []
        return events


def _external(block_hash: bytes) -> ExternalBlockHash:
    return maybe_convert_block_hash(BlockHash(block_hash))
