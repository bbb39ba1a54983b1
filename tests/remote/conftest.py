import contextlib
import itertools

import pytest
from nodes import PATIENT, Node, clean_environment
from stores import Garage, Proxy, Valkey

clean_environment()


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: with Redis, it is part of ./dev test")


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def start_store(cleanup, tmp_path):
    numbers = itertools.count()

    def start(kind, *options, **named):
        directory = tmp_path / f"store{next(numbers)}"
        if kind == "garage":
            store = Garage(directory)
        else:
            store = Valkey(directory, *options, redis=kind == "redis", **named)
        cleanup.callback(store.kill)
        return store

    return start


@pytest.fixture(params=["redis", "valkey", "garage"])
def store(request, start_store):
    return start_store(request.param)


@pytest.fixture
def start_proxy(cleanup):
    return lambda *arguments: cleanup.enter_context(contextlib.closing(Proxy(*arguments)))


@pytest.fixture
def start_node(cleanup):
    """A keyword is a flag, as in `ram="1MiB"`. `port` leads to the store in place of its own."""

    def start(store, port=None, env=None, size=8192, **options):
        flags = {"--ram": "64MiB", "--policy": "lru"}
        if store:
            flags |= {"--remote": store.address(port), **PATIENT}
            env = store.environment(port) | (env or {})
        flags |= {"--" + name.replace("_", "-"): str(value) for name, value in options.items()}
        return cleanup.enter_context(contextlib.closing(Node(flags, env, size)))

    return start
