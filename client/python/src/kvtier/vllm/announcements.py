"""Keeps what the routers have been told equal to what the daemon holds.

A router finds a block by walking from the start of a prompt, so a segment is announced only while
its parent is. Dynamo walks CPU first and STORAGE after that, and never back. So STORAGE stands for
all that is on the SSD, and also for all that follows a segment which is not in RAM.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, KVCacheEvent

from kvtier import Reset, WatchedPosition, WatchUpdate
from kvtier.vllm.block_events import BlockEvents
from kvtier.vllm.notes import Note, NoteFormat

_FEWEST_SPARE_NOTES = 4096


@dataclass(slots=True)
class _Position:
    parent: bytes = b""
    in_ram: bool = False
    on_ssd: bool = False
    note: bytes = b""
    """Empty while the tokens are unknown. It does not change while the position is announced."""
    daemon_has_note: bool = False
    media: tuple[str, ...] = ()
    """In which it is announced."""
    is_all_in_ram: bool = False
    """It is announced, and is in RAM with all that precedes it."""


class Announcements:
    """Not thread-safe. Changes only mark positions, so their cost falls to `take`."""

    def __init__(self, notes: NoteFormat, events: BlockEvents) -> None:
        self._notes = notes
        self._events = events
        self._positions: dict[bytes, _Position] = {}
        self._children: dict[bytes, set[bytes]] = {}
        self._marked: OrderedDict[bytes, None] = OrderedDict()
        self._last_seen: OrderedDict[bytes, int] = OrderedDict()
        """The number of the snapshot in or after which each was last stored, the lowest first."""
        self._snapshot = self._ended_snapshot = 0
        self._may_have_lost_some = False
        """A position that an ended snapshot lacks is lost, and `take` comes to it in its time."""
        self._adapter_roots: set[bytes] = set()
        self._spare_notes: OrderedDict[bytes, bytes] = OrderedDict()
        """For positions that are about to be stored, or that a restarted daemon may bring back."""
        self._most_positions = 0

    @property
    def are_behind(self) -> bool:
        return bool(self._marked) or self._may_have_lost_some

    def knows(self, key: bytes) -> bool:
        position = self._positions.get(key)
        return bool(position and position.note) or key in self._spare_notes

    def is_stored_without_note(self, key: bytes) -> bool:
        position = self._positions.get(key)
        return bool(position and self._is_stored(key) and not position.daemon_has_note)

    def learn(self, key: bytes, note: bytes) -> None:
        if (position := self._positions.get(key)) is None:
            self._keep_spare(key, note)
        elif not position.note:
            position.note = note
            self._mark([key])

    def apply(self, update: WatchUpdate) -> None:
        """Of a new snapshot, routers hear only how it differs from what they know."""
        if update.reset != Reset.NONE:
            self._snapshot += 1
        for news in update.positions:
            if news.stored:
                self._store(news)
            else:
                self._remove(news.key)
        if update.ends_snapshot or update.reset == Reset.LOST:
            self._ended_snapshot, self._may_have_lost_some = self._snapshot, bool(self._last_seen)

    def review_adapters(self) -> None:
        """A prompt has one adapter, so a change in those that are usable begins at the roots.

        Withdrawals come first, because a router cannot tell two adapters of one name apart.
        """
        self._mark(sorted(self._adapter_roots, key=lambda key: not self._positions[key].media))

    def repeat_all(self) -> None:
        """For when the routers have forgotten everything."""
        self._events.forget()
        for position in self._positions.values():
            position.media, position.is_all_in_ram = (), False
        self._mark(self._children.get(b"", ()))

    def take(self, most_positions: int) -> list[KVCacheEvent]:
        for _ in range(most_positions):
            if lost := self._next_lost():
                self._announce(lost)
            elif self._marked:
                self._announce(self._marked.popitem(last=False)[0])
            else:
                break
        return self._events.take()

    def _is_stored(self, key: bytes) -> bool:
        return self._last_seen.get(key, -1) >= self._ended_snapshot

    def _next_lost(self) -> bytes | None:
        oldest = next(iter(self._last_seen), None)
        self._may_have_lost_some = oldest is not None and not self._is_stored(oldest)
        return oldest if self._may_have_lost_some else None

    def _store(self, news: WatchedPosition) -> None:
        if (position := self._positions.get(news.key)) is None:
            position = _Position(news.parent, note=self._spare_notes.pop(news.key, b""))
            self._positions[news.key] = position
            self._most_positions = max(self._most_positions, len(self._positions))
        self._unlink(news.key, position)
        self._children.setdefault(news.parent, set()).add(news.key)
        self._last_seen[news.key] = self._snapshot
        self._last_seen.move_to_end(news.key)
        position.parent = news.parent
        position.in_ram, position.on_ssd = news.in_ram, news.on_ssd
        position.note, position.daemon_has_note = position.note or news.note, bool(news.note)
        self._mark([news.key])

    def _remove(self, key: bytes) -> None:
        if (position := self._positions.get(key)) is None:
            return
        self._last_seen.pop(key, None)
        if position.media:
            self._mark([key])
        else:
            self._drop(key, position)

    def _announce(self, key: bytes) -> None:
        position = self._positions[key]
        note = self._notes.read(position.note)
        if note is None:
            position.note = b""  # So that a request can teach it.
        elif note.lora and not note.parent_hash:
            self._adapter_roots.add(key)
        is_stored = self._is_stored(key)
        before, was_all_in_ram = position.media, position.is_all_in_ram
        position.media, position.is_all_in_ram = self._wanted(position, note if is_stored else None)
        if note:
            for medium in position.media:
                if medium not in before:
                    self._events.add(note, medium)
            for medium in before:
                if medium not in position.media:
                    self._events.remove(note, medium)
        if bool(before) != bool(position.media) or was_all_in_ram != position.is_all_in_ram:
            self._mark(self._children.get(key, ()))
        if not is_stored:
            self._drop(key, position)

    def _wanted(self, position: _Position, note: Note | None) -> tuple[tuple[str, ...], bool]:
        """Its `media` and `is_all_in_ram`."""
        if not (note and self._notes.is_usable(note)):
            return (), False
        parent = self._positions.get(position.parent)
        if note.parent_hash and not (parent and parent.media):
            return (), False
        if not position.in_ram:
            return (MEDIUM_STORAGE,), False
        is_all_in_ram = parent is None or parent.is_all_in_ram
        if is_all_in_ram and not position.on_ssd:
            return (MEDIUM_CPU,), True
        return (MEDIUM_CPU, MEDIUM_STORAGE), is_all_in_ram

    def _drop(self, key: bytes, position: _Position) -> None:
        del self._positions[key]
        self._marked.pop(key, None)
        self._last_seen.pop(key, None)
        self._adapter_roots.discard(key)
        self._unlink(key, position)
        if position.note:
            self._keep_spare(key, position.note)

    def _unlink(self, key: bytes, position: _Position) -> None:
        siblings = self._children.get(position.parent, set())
        siblings.discard(key)
        if not siblings:
            self._children.pop(position.parent, None)

    def _keep_spare(self, key: bytes, note: bytes) -> None:
        self._spare_notes[key] = note
        self._spare_notes.move_to_end(key)
        if len(self._spare_notes) > _FEWEST_SPARE_NOTES + self._most_positions:
            self._spare_notes.popitem(last=False)

    def _mark(self, keys: Iterable[bytes]) -> None:
        self._marked.update(dict.fromkeys(keys))
