"""Captures a logger with a filter, since the engines reset handlers when they set up logging."""

import contextlib
import logging
from types import SimpleNamespace


@contextlib.contextmanager
def logged_text(name):
    log, logger = SimpleNamespace(text=""), logging.getLogger(name)

    def note(record):
        log.text += f"{record.levelname} {record.getMessage()}\n"
        return True

    logger.addFilter(note)
    try:
        yield log
    finally:
        logger.removeFilter(note)
