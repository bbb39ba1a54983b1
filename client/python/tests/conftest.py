"""Fixtures for every suite. They need only pytest and the package."""

import contextlib

import pytest
from support import BIN_DIR

import kvtier
from kvtier.testing import Daemon


@pytest.fixture
def start_daemon():
    """Starts a real kvtierd with the given flags. Its policy is LRU, so that hits are certain."""
    with contextlib.ExitStack() as stack:

        def start(*flags, **options):
            defaults = {"--policy": "lru", "--ram": "64MiB"}
            missing = [word for pair in defaults.items() if pair[0] not in flags for word in pair]
            return stack.enter_context(Daemon(BIN_DIR, *flags, *missing, **options))

        yield start


@pytest.fixture
def daemon(start_daemon):
    return start_daemon("--ssd", "256MiB")


@pytest.fixture
def client(daemon):
    with kvtier.Client(daemon.runtime_dir) as client:
        yield client
