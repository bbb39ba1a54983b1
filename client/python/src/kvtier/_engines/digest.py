"""Shortens an engine's configuration to a field of a namespace."""

import hashlib
import json


def digest_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, default=_as_text).encode()).hexdigest()


def _as_text(value: object) -> str:
    """The order of a set differs from one process to the next."""
    return str(sorted(map(str, value)) if isinstance(value, set | frozenset) else value)
