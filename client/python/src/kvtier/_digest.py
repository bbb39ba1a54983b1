"""The tagged, length-framed SHA-256 of docs/reference/protocol.md."""

import hashlib
from collections.abc import Iterable

Field = tuple[str, bytes | str | int]


def digest_fields(fields: Iterable[Field]) -> bytes:
    hasher = hashlib.sha256()
    for tag, value in fields:
        for part in (tag.encode(), as_bytes(value)):
            hasher.update(len(part).to_bytes(8, "little"))
            hasher.update(part)
    return hasher.digest()


def as_bytes(value: bytes | str | int) -> bytes:
    if isinstance(value, str):
        return value.encode()
    return value if isinstance(value, bytes) else value.__index__().to_bytes(8, "little")
