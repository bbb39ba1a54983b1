"""Measures what the connector adds to the steps of vLLM's scheduler when every request misses.

Each round gives an idle engine a burst of new prompts, and steps it until all of them run. Three
engines take turns: one without a connector, one whose connector does nothing, and one with kvtier
and a real daemon. A step's time is all of `EngineCore.step` except the forward pass. Needs
vLLM 0.35 or later.
"""

import os

# vLLM reads its environment on import. On a CPU it insists on Triton, or Triton's interpreter.
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1")
os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")

import argparse
import gc
import random
import statistics
import sys
import time
from typing import Any

from timing import add_bin_dir, positive, spread
from vllm import SamplingParams
from vllm.v1.request import Request
from vllm_without_model import BLOCK, start_engine

from kvtier.testing import Daemon

WARM_UP_ROUNDS = 2
SEGMENT = 256
OUTPUT_TOKENS = 1024  # No request ends during a round.
SETTLING_SECONDS = 0.2  # For kvtier's reports on the round's requests.

Figures = dict[str, float]


class Burst:
    """One engine's part of a round."""

    def __init__(self, core: Any, prompts: dict[str, list[int]]) -> None:
        sampling = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
        self._core = core
        self._requests = [
            Request(name, tokens, sampling, None, block_hasher=core.request_block_hasher)
            for name, tokens in prompts.items()
        ]
        self._steps: list[float] = []
        self._adding = self._elapsed = self._cpu = 0.0

    def is_scheduled(self) -> bool:
        return len(self._core.scheduler.running) == len(self._requests)

    def step(self) -> None:
        cpu_started, started = time.process_time(), time.perf_counter()
        if not self._steps:
            for request in self._requests:
                self._core.add_request(request)
            self._adding = time.perf_counter() - started
        step_started = time.perf_counter()
        _, has_computed = self._core.step()
        seconds = time.perf_counter() - step_started
        self._steps.append(seconds - self._core.model_executor.ranks_seconds)
        if not has_computed:
            time.sleep(0.001)  # As vLLM's own loop does.
        self._elapsed += time.perf_counter() - started
        self._cpu += time.process_time() - cpu_started

    def end(self) -> Figures:
        self._core.abort_requests([request.request_id for request in self._requests])
        while self._core.scheduler.has_requests():
            self._core.step()
        seconds = {
            "all add_request calls": self._adding,
            "first step": self._steps[0],
            "median later step": statistics.median(self._steps[1:] or [0]),
            "mean step": statistics.mean(self._steps),
            "all steps": sum(self._steps),
            "until all run": self._elapsed,
            "CPU of all threads": self._cpu,
        }
        figures = {f"{name}, ms": 1000 * value for name, value in seconds.items()}
        return figures | {"steps": len(self._steps)}


def schedule(bursts: list[Burst], by_step: bool) -> None:
    """Taking turns by step cancels most of the machine's noise. Without a forward pass it would
    be unfair, because kvtier's threads would run in the other engines' time.
    """
    gc.collect()
    while pending := [burst for burst in bursts if not burst.is_scheduled()]:
        for burst in pending if by_step else pending[:1]:
            burst.step()


def run_rounds(daemon: Daemon, arguments: argparse.Namespace) -> dict[str, list[Figures]]:
    # On a loaded machine, the default timeout would drop lookups.
    settings = {"runtime_dir": str(daemon.runtime_dir), "weights": "v1", "lookup_timeout": 60}
    connectors = {
        "no connector": None,
        "an idle connector": {
            "kv_connector": "IdleConnector",
            "kv_connector_module_path": "vllm_without_model",
        },
        "kvtier": {
            "kv_connector": "KvtierConnector",
            "kv_connector_module_path": "kvtier.vllm",
            "kv_connector_extra_config": settings,
        },
    }
    longest = arguments.tokens + OUTPUT_TOKENS
    engines = {
        name: start_engine(
            daemon.directory,
            connector,
            max_model_len=longest,
            max_num_seqs=arguments.requests,
            max_num_batched_tokens=arguments.step_tokens,
            num_gpu_blocks_override=arguments.requests * (longest // BLOCK + 2),
        )
        for name, connector in connectors.items()
    }
    for core in engines.values():
        core.model_executor.forward_seconds = arguments.forward_ms / 1000
    rounds: dict[str, list[Figures]] = {name: [] for name in engines}
    chance = random.Random(0)
    for number in range(WARM_UP_ROUNDS + arguments.rounds):
        prompts = {
            f"{number}-{index}": chance.choices(range(2, 1000), k=arguments.tokens)
            for index in range(arguments.requests)
        }
        names = chance.sample(list(engines), len(engines))
        bursts = [Burst(engines[name], prompts) for name in names]
        schedule(bursts, by_step=arguments.forward_ms > 0)
        for name, burst in zip(names, bursts, strict=True):
            rounds[name].append(burst.end())
        time.sleep(SETTLING_SECONDS)
    for core in engines.values():
        core.scheduler.shutdown()
    gc.unfreeze()  # vLLM has frozen the heap, which Triton would report as a leak.
    counted, sent = daemon.command("status")["requests"], len(rounds["kvtier"]) * arguments.requests
    if counted != sent:
        sys.exit(f"the daemon counted {counted} requests, but the engine had {sent}")
    return {name: figures[WARM_UP_ROUNDS:] for name, figures in rounds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=positive, default=256)
    parser.add_argument("--tokens", type=positive, default=1024, help="of each prompt")
    parser.add_argument("--step-tokens", type=positive, default=8192, help="vLLM's token budget")
    parser.add_argument("--forward-ms", type=float, default=10, help="a forward pass's time")
    parser.add_argument("--rounds", type=positive, default=15)
    add_bin_dir(parser)
    arguments = parser.parse_args()
    if arguments.tokens <= SEGMENT:
        parser.error(f"--tokens {arguments.tokens} needs no lookup; pass more than {SEGMENT}")

    with Daemon(arguments.bin_dir, "--ram", "64MiB") as daemon:
        rounds = run_rounds(daemon, arguments)
    bare = rounds.pop("no connector")
    print(f"{arguments.requests} requests; medians and ranges of {arguments.rounds} rounds.\n")
    print(f"{'':<28}{'no connector':<28}" + "".join(f"{f'added by {n}':<32}" for n in rounds))
    for figure in bare[0]:
        added = (
            spread([ours[figure] - base[figure] for ours, base in zip(each, bare, strict=True)])
            for each in rounds.values()
        )
        row = f"{figure:<28}{spread([base[figure] for base in bare]):<28}"
        print(row + "".join(f"{text:<32}" for text in added))


if __name__ == "__main__":
    main()
