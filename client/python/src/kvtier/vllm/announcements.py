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
    is_stored: bool = False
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
        self._not_in_snapshot: set[bytes] = set()
        self._spare_notes: OrderedDict[bytes, bytes] = OrderedDict()
        """For positions that are about to be stored, or that a restarted daemon may bring back."""
        self._most_positions = 0

    @property
    def are_behind(self) -> bool:
        return bool(self._marked)

    def knows(self, key: bytes) -> bool:
        position = self._positions.get(key)
        return bool(position and position.note) or key in self._spare_notes

    def is_stored_without_note(self, key: bytes) -> bool:
        position = self._positions.get(key)
        return bool(position and position.is_stored and not position.daemon_has_note)

    def learn(self, key: bytes, note: bytes) -> None:
        if (position := self._positions.get(key)) is None:
            self._keep_spare(key, note)
        elif not position.note:
            position.note = note
            self._mark([key])

    def apply(self, update: WatchUpdate) -> None:
        """Of a new snapshot, routers hear only how it differs from what they know."""
        if update.reset != Reset.NONE:
            self._not_in_snapshot = set(self._positions)
        for news in update.positions:
            self._not_in_snapshot.discard(news.key)
            if news.stored:
                self._store(news)
            else:
                self._remove(news.key)
        if update.ends_snapshot or update.reset == Reset.LOST:
            for key in self._not_in_snapshot:
                self._remove(key)
            self._not_in_snapshot = set()

    def review_adapters(self) -> None:
        """A prompt has one adapter, so a change in those that are usable begins at the roots."""
        self._mark(self._children.get(b"", ()))

    def repeat_all(self) -> None:
        """For when the routers have forgotten everything."""
        self._events.forget()
        for position in self._positions.values():
            position.media, position.is_all_in_ram = (), False
        self._mark(self._children.get(b"", ()))

    def take(self, most_positions: int) -> list[KVCacheEvent]:
        while self._marked and most_positions:
            self._announce(self._marked.popitem(last=False)[0])
            most_positions -= 1
        return self._events.take()

    def _store(self, news: WatchedPosition) -> None:
        if (position := self._positions.get(news.key)) is None:
            position = _Position(news.parent, note=self._spare_notes.pop(news.key, b""))
            self._positions[news.key] = position
            self._most_positions = max(self._most_positions, len(self._positions))
        self._unlink(news.key, position)
        self._children.setdefault(news.parent, set()).add(news.key)
        position.parent, position.is_stored = news.parent, True
        position.in_ram, position.on_ssd = news.in_ram, news.on_ssd
        position.note, position.daemon_has_note = position.note or news.note, bool(news.note)
        self._mark([news.key])

    def _remove(self, key: bytes) -> None:
        if (position := self._positions.get(key)) is None:
            return
        position.is_stored = False
        if position.media:
            self._mark([key])
        else:
            self._drop(key, position)

    def _announce(self, key: bytes) -> None:
        position = self._positions[key]
        note = self._notes.read(position.note)
        if note is None:
            position.note = b""  # So that a request can teach it.
        before, was_all_in_ram = position.media, position.is_all_in_ram
        position.media, position.is_all_in_ram = self._wanted(position, note)
        if note:
            for medium in position.media:
                if medium not in before:
                    self._events.add(note, medium)
            for medium in before:
                if medium not in position.media:
                    self._events.remove(note, medium)
        if bool(before) != bool(position.media) or was_all_in_ram != position.is_all_in_ram:
            self._mark(self._children.get(key, ()))
        if not position.is_stored:
            self._drop(key, position)

    def _wanted(self, position: _Position, note: Note | None) -> tuple[tuple[str, ...], bool]:
        """Its `media` and `is_all_in_ram`."""
        if not (position.is_stored and note and self._notes.is_usable(note)):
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
