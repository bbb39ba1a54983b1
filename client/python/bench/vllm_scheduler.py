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
SETTLING_SECONDS = 0.2  # For kvtier's reports on the requests of its round.

Figures = dict[str, float]


def measure(core: Any, prompts: dict[str, list[int]]) -> Figures:
    sampling = SamplingParams(max_tokens=OUTPUT_TOKENS, ignore_eos=True)
    requests = [
        Request(name, tokens, sampling, None, block_hasher=core.request_block_hasher)
        for name, tokens in prompts.items()
    ]
    gc.collect()
    cpu_started, started = time.process_time(), time.perf_counter()
    for request in requests:
        core.add_request(request)
    adding, steps = time.perf_counter() - started, []
    while len(core.scheduler.running) < len(requests):
        step_started = time.perf_counter()
        _, has_computed = core.step()
        steps.append(time.perf_counter() - step_started - core.model_executor.ranks_seconds)
        if not has_computed:
            time.sleep(0.001)  # As vLLM's own loop does.
    elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    core.abort_requests(list(prompts))
    while core.scheduler.has_requests():
        core.step()
    time.sleep(SETTLING_SECONDS)
    later = steps[1:] or [0]
    seconds = {
        "all add_request calls": adding,
        "first step": steps[0],
        "median later step": statistics.median(later),
        "mean step": statistics.mean(steps),
        "all steps": sum(steps),
        "until all run": elapsed,
        "CPU of all threads": cpu,
    }
    return {f"{name}, ms": 1000 * value for name, value in seconds.items()} | {"steps": len(steps)}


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
    rounds: dict[str, list[Figures]] = {name: [] for name in engines}
    chance = random.Random(0)
    for number in range(WARM_UP_ROUNDS + arguments.rounds):
        prompts = {
            f"{number}-{index}": chance.choices(range(2, 1000), k=arguments.tokens)
            for index in range(arguments.requests)
        }
        for name in list(engines)[:: -1 if number % 2 else 1]:
            engines[name].model_executor.forward_seconds = arguments.forward_ms / 1000
            rounds[name].append(measure(engines[name], prompts))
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
    parser.add_argument("--rounds", type=positive, default=9)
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
