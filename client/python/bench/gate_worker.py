"""What the real engines of `kvtier-bench gate` share. That program carries these files.

Standard input is a socket. Each line of JSON on it gets one in reply: first the cell, and then
orders to attach to a daemon or to serve requests. On an error it exits, saying why in one line.
"""

import gc
import itertools
import json
import logging
import socket
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import Any, NamedTuple, Protocol

import kvtier

Json = dict[str, Any]

TIERS = (kvtier.Tier.GPU, kvtier.Tier.RAM, kvtier.Tier.SSD)
COLUMNS = (
    "prompt_tokens",
    "restored_tokens",
    "hit_tokens",
    "ttft_us",
    "tpot_us",
    "prefill_us",
    "fault",
    "output",
)
# How the adapters' reasons begin when the daemon did answer.
NOT_FAULTS = ("the policy declined", "the restore ended early", "the publish ended early")


class Answer(NamedTuple):
    started: float
    token_times: list[float]
    prefill_seconds: float
    usage: Any
    """The adapter's own."""
    digest: str
    """Of all that must be the same with and without a cache."""


class Engine(Protocol):
    cpu_threads: int | None
    """None on a GPU."""

    def describe(self) -> Json:
        """Its `description`, its `bytes_per_token`, and the `sha256` of weights and prompts."""

    def attach(self, runtime_dir: str) -> None:
        """With "", the engine runs without a cache."""

    def answer(self, request: int) -> Answer:
        """As many threads call it as the cell has requests in flight."""


def prose() -> str:
    """Text to cut prompts from, so that a trained model's KV is as it would be in use."""
    return " ".join(" ".join(topics[name] for name in sorted(topics)).split())


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def sample_of(answer: Answer, has_daemon: bool) -> Json:
    usage = answer.usage
    steps = [after - before for before, after in itertools.pairwise(answer.token_times)]
    faults = [reason for reason in usage.reasons if not reason.startswith(NOT_FAULTS)]
    return {
        "prompt_tokens": usage.prompt_tokens,
        "restored_tokens": usage.restored_tokens,
        "hit_tokens": [usage.hit_tokens_by_tier.get(tier, 0) for tier in TIERS],
        "ttft_us": microseconds(answer.token_times[0] - answer.started),
        "tpot_us": microseconds(sum(steps) / len(steps)),
        "prefill_us": microseconds(answer.prefill_seconds),
        "fault": faults[0] if faults and has_daemon else "",
        "output": answer.digest[:16],
        "decode_us": [microseconds(step) for step in steps],
    }


class Worker:
    def __init__(self, engine: Engine, concurrency: int) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(concurrency)
        self._has_daemon = False

    def attach(self, runtime_dir: str) -> Json:
        self._has_daemon = bool(runtime_dir)
        self._engine.attach(runtime_dir)
        gc.collect()
        return {}

    def serve(self, first: int, end: int) -> Json:
        started, cpu_before = time.perf_counter(), time.process_time()
        answers = list(self._threads.map(self._engine.answer, range(first, end)))
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu_before
        served = [sample_of(answer, self._has_daemon) for answer in answers]
        threads = self._engine.cpu_threads
        return {
            "first": first,
            "wall_us": microseconds(wall),
            "cpu_us": microseconds(cpu),
            "device_busy_us": microseconds(cpu / threads) if threads else -1,
            "decode_us": [step for request in served for step in request["decode_us"]],
            **{column: [request[column] for request in served] for column in COLUMNS},
        }


def take_orders(start: Callable[[Json], Engine]) -> None:
    with socket.socket(fileno=0) as link, link.makefile("r", encoding="utf-8") as lines:

        def reply(message: Json) -> None:
            link.sendall(json.dumps(message).encode() + b"\n")

        cell = json.loads(lines.readline())
        engine = start(cell)
        worker = Worker(engine, cell["concurrency"])
        gc.freeze()  # Or a collection that walks the whole engine would land in some decode step.
        reply(engine.describe())
        for order in map(json.loads, lines):
            reply(worker.attach(order["attach"]) if "attach" in order else worker.serve(**order))


def work(start: Callable[[Json], Engine]) -> None:
    logging.getLogger("kvtier").setLevel(logging.ERROR)  # It would warn of each intended crash.
    try:
        take_orders(start)
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
