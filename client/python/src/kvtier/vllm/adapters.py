"""Tells LoRA adapters apart by content. vLLM's hashes know only their names and paths."""

import time
from pathlib import Path

from vllm.lora.request import LoRARequest

from kvtier._engines.checkpoint import digest_files, last_change_ns, locate
from kvtier.vllm.startup import log


class Adapters:
    """vLLM loads and reloads an adapter without telling a connector. So the files say what it has
    only if they are older than the engine, and other adapters go past the cache.

    Thread-safe.
    """

    def __init__(self) -> None:
        self._started_ns = time.time_ns()
        self._known: dict[str, tuple[Path, bytes]] = {}
        self._bypassed: set[str] = set()

    def identify(self, lora: LoRARequest | None) -> bytes | None:
        """Empty for the base model, and None for an adapter that must not use the cache."""
        if lora is None:
            return b""
        name = lora.lora_path
        if name not in self._known and name not in self._bypassed:
            try:
                path = locate(name)
                self._known[name] = path, digest_files(path)
            except (OSError, RuntimeError, ValueError) as error:
                self._bypass(name, error)
        return self._known[name][1] if self.is_unchanged(lora) else None

    def is_unchanged(self, lora: LoRARequest | None) -> bool:
        """For an adapter that `identify` has seen."""
        if lora is None:
            return True
        name = lora.lora_path
        try:
            if name in self._bypassed or last_change_ns(self._known[name][0]) >= self._started_ns:
                self._bypass(name, "its files have changed since the engine started")
        except OSError as error:
            self._bypass(name, error)
        return name not in self._bypassed

    def _bypass(self, name: str, reason: object) -> None:
        if name not in self._bypassed:
            self._bypassed.add(name)
            log.warning("kvtier: the adapter %s is not cached until a restart: %s", name, reason)
