"""tools/test-llama-cpp runs this suite, in an environment that has the engine."""

import contextlib
import functools

import pytest
from llama_rig import answer, load
from make_gguf import convert, make_random

import kvtier.llama_cpp


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    @functools.cache
    def make(architecture="llama", **options):
        path = tmp_path_factory.mktemp("model") / f"{architecture}.gguf"
        make_random(path, architecture, **options)
        return path

    return make


@pytest.fixture(scope="session")
def model(model_of):
    return model_of()


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "smollm.gguf"
    convert(path, "HuggingFaceTB/SmolLM2-135M-Instruct")
    return path


@pytest.fixture
def attached(daemon, model):
    """Makes a Llama with kvtier, as a new process would, and returns it with its cache."""
    with contextlib.ExitStack() as stack:

        def start(path=model, settings=None, **options):
            llm = stack.enter_context(contextlib.closing(load(path, **options)))
            settings = {"runtime_dir": str(daemon.runtime_dir), **(settings or {})}
            return llm, kvtier.llama_cpp.attach(llm, **settings)

        yield start


@pytest.fixture
def serve(attached):
    """Has a new Llama answer one prompt and end. Returns the answer and the usage."""

    def run(prompt, *arguments, count=4, **options):
        llm, cache = attached(*arguments, **options)
        result = answer(llm, prompt, count)
        llm.close()
        return result, cache.usage

    return run
