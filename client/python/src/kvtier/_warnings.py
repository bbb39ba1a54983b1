"""Warnings about conditions that can recur with every request."""

import logging

from kvtier._deadline import Deadline

_QUIET_SECONDS = 60

_log = logging.getLogger("kvtier")
_quiet: dict[str, Deadline] = {}


def warn_rarely(template: str, *arguments: object) -> None:
    """Logs each template, which must be a literal, at most once a minute."""
    if template not in _quiet or not _quiet[template].left:
        _quiet[template] = Deadline(_QUIET_SECONDS)
        _log.warning(template, *arguments)
