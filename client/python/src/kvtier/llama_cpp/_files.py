"""Names the files that llama.cpp has loaded, by their content."""

import os
import re
import weakref
from collections.abc import Sequence
from pathlib import Path

import xxhash

from kvtier._engines.checkpoint import last_change_ns
from kvtier.llama_cpp._usage import Uncacheable

_READ_BYTES = 1 << 20


class LoadedFiles:
    """Files that llama.cpp began to read at `loaded_ns`. Raises Uncacheable if they have changed.

    They stay open, so that `check` follows the files that were loaded and not their names.
    """

    def __init__(self, paths: Sequence[Path], loaded_ns: int) -> None:
        self._files: dict[Path, int] = {}
        self.close = weakref.finalize(self, _close, self._files)
        self.close.atexit = False
        try:
            for path in paths:
                self._files[path] = os.open(path, os.O_RDONLY)
            self._versions = {path: _version(file) for path, file in self._files.items()}
            self.digest = " ".join(map(_digest, self._files.values()))
            changed = [path for path in paths if last_change_ns(path) >= loaded_ns]
        except OSError as error:
            raise Uncacheable(f"a loaded file cannot be read again: {error}") from None
        if changed:
            raise Uncacheable(
                f"{changed[0]} may have changed since it was loaded; import kvtier.llama_cpp "
                "first, and then load the file again"
            )

    def check(self) -> None:
        """A write into a mapped file changes the weights of the running model."""
        for path, file in self._files.items():
            if _version(file) != self._versions[path]:
                raise Uncacheable(f"{path} was overwritten while in use; load the model again")


def parts_of(path: Path, count: int) -> list[Path]:
    """The files of a model that is split into `count`, where `path` is the first."""
    if count <= 1:
        return [path]
    stem = re.sub(r"-\d{5}-of-\d{5}\.gguf$", "", path.name)
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count:05}.gguf") for n in range(count)]


def build_digest() -> str:
    """Of llama.cpp's libraries in this process. Their version misses patches and compiler flags."""
    maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
    digests = []
    for path in set(re.findall(r" (/.*/lib(?:llama|ggml)[^/\n]*)$", maps, re.MULTILINE)):
        try:
            with open(path, "rb") as library:
                digests.append(_digest(library.fileno()))
        except OSError:
            raise Uncacheable(f"{path} is no longer there; restart this process") from None
    return xxhash.xxh3_128_hexdigest(" ".join(sorted(digests)).encode())


def _digest(file: int) -> str:
    hasher = xxhash.xxh3_128()
    while data := os.read(file, _READ_BYTES):
        hasher.update(data)
    return hasher.hexdigest()


def _version(file: int) -> tuple[int, int]:
    """Not the change time, which also moves when another file takes this one's name."""
    status = os.fstat(file)
    return status.st_size, status.st_mtime_ns


def _close(files: dict[Path, int]) -> None:
    while files:
        os.close(files.popitem()[1])
