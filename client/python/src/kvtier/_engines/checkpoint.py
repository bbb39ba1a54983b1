"""Names the weights that an engine has loaded, by their files.

Reading a large checkpoint again would delay every start by minutes, so large files count by size
and change times. The kernel sets the change time on every write, so that errs only towards a miss.
"""

import hashlib
import logging
import secrets
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download

from kvtier._digest import Field, digest_fields

_LARGEST_READ_BYTES = 256 << 20
_FORMATS_THAT_READ_THE_FILES = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "hf",
    "mistral",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)


def locate(name: str, revision: str | None = None, cache_dir: str | None = None) -> Path:
    """The local copy of a path or a Hugging Face name. Raises ValueError if there is none."""
    if (path := Path(name).expanduser()).exists():
        return path
    try:
        snapshot = snapshot_download(
            name, revision=revision, cache_dir=cache_dir, local_files_only=True, allow_patterns=[]
        )
    except (OSError, ValueError):
        raise ValueError(f"{name!r} is not a path or in the Hugging Face cache") from None
    return Path(str(snapshot))


def last_change_ns(path: Path) -> int:
    """Also moves on when a file is added or removed, or a link on the way to it is repointed."""
    entries = [path, *_files(path)]
    links = [parent.lstat() for parent in path.absolute().parents if parent.is_symlink()]
    statuses = [*links, *(status for each in entries for status in (each.stat(), each.lstat()))]
    return max(status.st_ctime_ns for status in statuses)


def digest_files(path: Path) -> bytes:
    fields: list[Field] = []
    for file in _files(path):
        status = file.stat()
        fields += [("name", file.name), ("size", status.st_size)]
        if status.st_size <= _LARGEST_READ_BYTES:
            fields.append(("content", hashlib.sha256(file.read_bytes()).digest()))
        else:
            fields.append(("times", f"{status.st_mtime_ns} {status.st_ctime_ns}"))
    return digest_fields(fields)


def identify_weights(
    model: str, revision: str | None, load_format: str, cache_dir: str | None, log: logging.Logger
) -> str:
    """Call it after the engine has loaded them. Raises ValueError if the files cannot tell."""
    advice = 'name this version of the weights in kvtier\'s setting "weights"'
    if load_format not in _FORMATS_THAT_READ_THE_FILES:
        raise ValueError(f"kvtier cannot tell what --load-format {load_format} loads; {advice}")
    try:
        path = locate(model, revision, cache_dir)
    except ValueError as error:
        raise ValueError(f"kvtier cannot find the weights: {error}; {advice}") from None
    if not Path(model).expanduser().exists():
        return f"commit {path.name}"
    digest = digest_files(path)
    if last_change_ns(path) < process_start_ns():
        return f"files {digest.hex()}"
    log.warning(
        "kvtier: %s has changed since this process started, so it may not be what was loaded. "
        "Nothing stored now will hit after a restart; to keep it, %s",
        model,
        advice,
    )
    return f"unknown {secrets.token_hex(16)}"


def process_start_ns() -> int:
    return int(psutil.Process().create_time() * 1e9)


def _files(path: Path) -> list[Path]:
    return sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
