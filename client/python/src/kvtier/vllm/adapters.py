"""Tells LoRA adapters apart by content. vLLM's hashes know only their names and paths."""

import functools
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from vllm.lora.request import LoRARequest

from kvtier._background import Backlog
from kvtier._engines.checkpoint import digest_files, last_change_ns, locate
from kvtier._engines.faults import FaultLog


@dataclass
class _Files:
    path: Path
    inode: int
    digest: bytes = b""
    objection: str = ""
    is_awaited: bool = False


class Adapters:
    """vLLM loads an adapter whenever it needs it, and keeps it under a number that the caller
    chooses. So the files say what vLLM has only if they are older than the engine, and the number
    has stood for nothing else. Other adapters go past the cache.

    Training makes adapters without end, so only those older than the engine take memory here.
    `identify` is for any thread, and the rest for the scheduler's.
    """

    def __init__(self, faults: FaultLog) -> None:
        self._faults = faults
        self._started_ns = time.time_ns()
        self._old: dict[str, _Files] = {}
        self._old_by_number: dict[int, _Files] = {}
        self._old_paths_by_name: dict[str, str] = {}
        self._unread = Backlog(sys.maxsize)
        self._numbers_of_new = range(0)
        self._objection = ""
        self.changes = 0
        """Rises when `digest_at` or `path_of` may have a new answer."""
        self.on_read: Callable[[], None] = lambda: None
        """Called on another thread, when a digest that `digest_at` lacked has raised `changes`."""

    def note_use(self, lora: LoRARequest | None) -> None:
        """Must come before vLLM can load the adapter."""
        if lora is None:
            return
        number, others = lora.lora_int_id, self._numbers_of_new
        files = self._old.get(lora.lora_path) or self._find_old(lora.lora_path)
        self._name(lora.lora_name, lora.lora_path if files else None)
        earlier = self._old_by_number.get(number)
        is_reused = earlier is not files if earlier else number in others
        if is_reused:
            for each in filter(None, (files, earlier)):
                self._object(each, f"the adapter number {number} may have stood for another path")
        if files is None:
            ends = (number, others[0], others[-1]) if others else (number,)
            self._numbers_of_new = range(min(ends), max(ends) + 1)
            return
        self._old_by_number[number] = files
        if type(lora) is not LoRARequest:
            self._object(files, f"a {type(lora).__name__} may bring weights of its own")

    def distrust_all(self) -> None:
        self.changes += not self._objection
        self._objection = "a call to the workers may have changed it"

    def digest_at(self, path: str) -> bytes | None:
        """As `identify`, but it logs nothing and touches no file.

        For files that have not been read yet, it gives None and has them read in the background.
        """
        files = self._old.get(path)
        if not files or files.objection or self._objection:
            return None
        if not (digest := files.digest) and not files.is_awaited:
            files.is_awaited = True
            self._unread.add(functools.partial(self._read, files))
        return digest or None

    def path_of(self, name: str) -> str | None:
        """What the name last stood for. A router knows an adapter by its name alone."""
        return self._old_paths_by_name.get(name)

    def identify(self, lora: LoRARequest | None) -> bytes | None:
        """Empty for the base model, and None for an adapter that must not use the cache."""
        if lora is None:
            return b""
        if files := self._old.get(lora.lora_path):
            self._check(files)
            if not (objection := files.objection or self._objection):
                return files.digest
        else:
            objection = "its files are missing, or newer than the engine"
        self._faults.warn(
            "an adapter is not cached until a restart", f"{lora.lora_path!r}: {objection}"
        )
        return None

    def _name(self, name: str, old_path: str | None) -> None:
        if self._old_paths_by_name.pop(name, None) != old_path:
            self.changes += 1
        if old_path is not None:
            self._old_paths_by_name[name] = old_path

    def _read(self, files: _Files) -> None:
        self._check(files)
        self.changes += 1
        self.on_read()

    def _check(self, files: _Files) -> None:
        try:
            digest = files.digest or digest_files(files.path)
            if files.path.stat().st_ino != files.inode or self._is_new(files.path):
                self._object(files, "its files have changed since the engine started")
            files.digest = digest
        except OSError as error:
            self._object(files, str(error))

    def _object(self, files: _Files, objection: str) -> None:
        is_news, files.objection = not files.objection, objection
        self.changes += is_news

    def _find_old(self, name: str) -> _Files | None:
        try:
            path = locate(name)
            if not self._is_new(path):
                self._old[name] = _Files(path, path.stat().st_ino)
        except (OSError, RuntimeError, ValueError):
            return None
        return self._old.get(name)

    def _is_new(self, path: Path) -> bool:
        return last_change_ns(path) >= self._started_ns
