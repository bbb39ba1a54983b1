"""What a router must be told of one segment. kvtierd can keep it as the segment's note."""

from typing import Any, Literal

import msgspec
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import resolve_block_hashes, to_event_extra_keys
from vllm.v1.request import Request

from kvtier import HitRule
from kvtier.vllm.adapters import Adapters
from kvtier.vllm.geometry import Geometry


class Lora(msgspec.Struct, array_like=True, frozen=True):  # type: ignore[call-arg, misc, unused-ignore]
    name: str
    path: str
    digest: bytes
    """Of the files that computed the segment. vLLM's hashes know only the name and the path."""


class Note(msgspec.Struct, array_like=True):  # type: ignore[call-arg, misc, unused-ignore]
    """As MessagePack. `hashes`, `extra_keys` and `lookaheads` have an item for each block."""

    version: Literal[1]
    parent_hash: bytes | None
    """Of the block before the segment. None at the start of a prompt."""
    hashes: list[bytes]
    tokens: list[int]
    extra_keys: list[tuple[Any, ...] | None] | None
    lookaheads: list[list[int]] | None
    lora: Lora | None
    salt: str | None


class NoteFormat:
    """Describes the blocks of one of vLLM's cache groups: the first with full attention, if any."""

    def __init__(self, geometry: Geometry, pool: BlockPool, adapters: Adapters) -> None:
        rules = [each.group.rule for each in geometry.groups]
        self.group = rules.index(HitRule.EVERY_SEGMENT) if HitRule.EVERY_SEGMENT in rules else 0
        self.tokens_per_block = geometry.groups[self.group].tokens_per_block
        self._blocks = geometry.groups[self.group].blocks_per_position
        self._pool = pool
        self._adapters = adapters
        self._decoder = msgspec.msgpack.Decoder(Note)

    def write(self, request: Request, position: int) -> bytes | None:
        """None for a request whose adapter must not use the cache, or whose texts are not UTF-8."""
        pool, size, lora = self._pool, self.tokens_per_block, None
        if used := request.lora_request:
            if not (digest := self._adapters.digest_at(used.lora_path)):
                return None
            lora = Lora(used.lora_name, used.lora_path, digest)
        blocks = range(position * self._blocks, (position + 1) * self._blocks)
        hashes = resolve_block_hashes(request.block_hashes, pool.hash_block_size, size)
        extra_keys, media_index = [], 0
        for block in blocks:
            keys, media_index = pool.generate_event_extra_keys(
                request, block * size, (block + 1) * size, media_index
            )
            extra_keys.append(keys)
        note = Note(
            version=1,
            parent_hash=hashes[blocks.start - 1] if position else None,
            hashes=[hashes[block] for block in blocks],
            tokens=list(request.all_token_ids[blocks.start * size : blocks.stop * size]),
            extra_keys=to_event_extra_keys(extra_keys),
            lookaheads=(
                [list(pool.get_lookahead_token_ids(request, (each + 1) * size)) for each in blocks]
                if pool.num_hash_lookahead_tokens
                else None
            ),
            lora=lora,
            salt=request.cache_salt or None,
        )
        try:
            return bytes(msgspec.msgpack.encode(note))
        except UnicodeError:
            return None

    def read(self, data: bytes) -> Note | None:
        """None for a note of another program or release."""
        try:
            note: Note = self._decoder.decode(data)
        except (msgspec.DecodeError, UnicodeError):
            return None
        counts = {len(each) for each in (note.extra_keys, note.lookaheads) if each}
        fits = counts | {len(note.hashes)} == {self._blocks}
        return note if fits and len(note.tokens) == self._blocks * self.tokens_per_block else None

    def is_usable(self, note: Note) -> bool:
        """Whether this engine would look the segment up, given a request with the note's tokens."""
        if (lora := note.lora) is None:
            return True
        adapters = self._adapters
        return adapters.path_of(lora.name) == lora.path and (
            adapters.digest_at(lora.path) == lora.digest
        )
