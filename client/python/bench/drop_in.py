"""Times `generate` on an attached model against the same model without kvtier.

Each round runs both arms of each case, in alternating order, and a case's figure is the median of
its rounds' ratios. Exits with 1 if a figure misses its target, or if a call is not the hit or the
miss that its case is about.
"""

import argparse
import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from timing import add_bin_dir, positive, spread

import kvtier
from kvtier.testing import Daemon
from kvtier.transformers import attach

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# Tokens in the prompt, and new tokens. The second case is the shortest whose KV is kept, and the
# third the shortest that publishes, so these two carry the largest share of fixed costs.
MISSES = [(32, 16), (32, 38), (256, 1), (300, 16)]
HISTORY_TOKENS, TURN_TOKENS, REPLY_TOKENS = 1000, 32, 16


class Times(NamedTuple):
    plain: float
    attached: float
    check: float
    """The part of `attached` that read the weights."""


class Bench:
    def __init__(self, model: Any, client: kvtier.Client, clock: Callable[[], float]) -> None:
        self._model = model
        self._plain = model.generate
        self._attachment = attach(model, client)
        self._clock = clock

    def miss(self, tokens: int, new_tokens: int, plain_first: bool) -> Times:
        prompt = self._tokens(tokens)
        times, _, _ = self._pair(prompt, prompt, {}, new_tokens, plain_first)
        self._expect(restored=0, published=(tokens + new_tokens - 1) // 256 * 256)
        return times

    def chat(self, tokens: int, new_tokens: int) -> Callable[[bool], Times]:
        """Starts a conversation. Each call of the result is its next turn, in both arms."""
        options = self._options(new_tokens)
        first = self._model.generate(self._tokens(tokens), return_dict_in_generate=True, **options)
        name = "cache" if "cache" in first else "past_key_values"
        own, histories = {name: copy.deepcopy(first[name])}, [first.sequences] * 2

        def turn(plain_first: bool) -> Times:
            message, known = self._tokens(TURN_TOKENS), histories[1].shape[1] - 1
            plain, attached = (torch.cat([each, message], dim=1) for each in histories)
            times, *histories[:] = self._pair(plain, attached, own, new_tokens, plain_first)
            self._expect(known, (histories[1].shape[1] - 1) // 256 * 256 - known // 256 * 256)
            return times

        return turn

    def _pair(
        self, plain: Any, attached: Any, own: dict[str, Any], new_tokens: int, plain_first: bool
    ) -> tuple[Times, Any, Any]:
        arms = [(self._plain, plain, own), (self._model.generate, attached, {})]
        results = []
        for generate, prompt, cache in arms[:: 1 if plain_first else -1]:
            options = {"attention_mask": torch.ones_like(prompt), **self._options(new_tokens)}
            started, wall = self._clock(), time.perf_counter()
            output = generate(prompt, **options, **cache)
            results.append((self._clock() - started, time.perf_counter() - wall, output))
        (base, _, plain), (ours, wall, attached) = results[:: 1 if plain_first else -1]
        # The check is timed by the wall clock, so take it as a share of the call.
        check = ours * self._attachment.usage.check_seconds / wall
        return Times(base, ours, check), plain, attached

    def _expect(self, restored: int, published: int) -> None:
        usage = self._attachment.usage
        if (usage.restored_tokens, usage.published_tokens, usage.reasons) != (
            restored,
            published,
            [],
        ):
            sys.exit(f"A call should have restored {restored} and published {published}: {usage}")

    def _tokens(self, count: int) -> torch.Tensor:
        return torch.randint(100, self._model.config.vocab_size, (1, count))

    def _options(self, new_tokens: int) -> dict[str, Any]:
        return {"do_sample": False, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=positive, default=8)
    parser.add_argument("--threads", type=positive, default=1)
    parser.add_argument(
        "--clock",
        choices=CLOCKS,
        default="wall",
        help="cpu is steadier on a busy machine, but leaves out waits and the daemon's work",
    )
    add_bin_dir(parser)
    return parser.parse_args()


def report(name: str, rounds: list[Times], target: float, with_check: bool) -> bool:
    ratios = [(each.attached - (not with_check) * each.check) / each.plain for each in rounds]
    met = statistics.median(ratios) <= target
    plain, _, check = map(statistics.median, zip(*rounds, strict=True))
    verdict = f"{target} {'met' if met else 'MISSED'}"
    print(
        f"{name:<34}{plain:>7.2f} s{check * 1000:>6.0f} ms  {spread(ratios):<24}{verdict}",
        flush=True,
    )
    return met


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(arguments.model, dtype=arguments.dtype)
    orders = [number % 2 == 0 for number in range(arguments.rounds)]
    flags = ("--policy", "lru", "--ram", "1GiB", "--ssd", "2GiB")
    with Daemon(arguments.bin_dir, *flags) as daemon, kvtier.Client(daemon.runtime_dir) as client:
        bench = Bench(model, client, CLOCKS[arguments.clock])
        bench.miss(256, 2, True)  # Touches the weights and the staging areas.
        gc.freeze()  # Or a collection that walks all of torch would land in one arm.
        print(f"{arguments.model} in {model.dtype}, threads: {arguments.threads}")
        print(f"{'':<34}{'plain':>9}{'check':>9}  {'ratio: median (range)':<24}target")
        met = []
        for tokens, new_tokens in MISSES:
            rounds = [bench.miss(tokens, new_tokens, order) for order in orders]
            name = f"{'too short' if tokens < 256 else 'miss'}: {tokens} tokens, {new_tokens} new"
            met.append(report(name, rounds, 1.05, with_check=True))
        rounds = list(map(bench.chat(HISTORY_TOKENS, REPLY_TOKENS), orders))
        met.append(report("next turn, without the check", rounds, 1.2, with_check=False))
        print(f"{'next turn, with the check':<54}{spread([b / a for a, b, _ in rounds])}")
    gc.unfreeze()
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
