"""Times a real model's first token: cold, from RAM, and from the SSD after a crash of the daemon.

It uses a GPU if there is one. Exits with 1 if a hit changes one bit of the logits, comes from
another tier than it should, or misses the device path that it should take.
"""

import argparse
import contextlib
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import stand_in
import torch
import transformers
from timing import ROOT, add_bin_dir, positive, spread

import kvtier
from kvtier._cuda import driver
from kvtier.testing import Daemon
from kvtier.transformers import PrefixCache, UnsupportedError, only_observes

SEGMENT_TOKENS = 256
NEW_TOKENS = 8
QUESTION = "\n\nIn one sentence, the purpose of this program is to"
GREEDY: dict[str, Any] = {
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}
ONE_PASS = "cold, transformers alone"
COLD = "cold, publishing"
RAM = "from RAM"
SSD = "from SSD after kill -9"

AnyDaemon = Daemon | stand_in.RemoteDaemon


class Bench:
    def __init__(self, model: Any, tokenizer: Any, prompt: torch.Tensor) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._prompt = prompt
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)

    def round(self, cache: PrefixCache, daemon: AnyDaemon, number: int) -> None:
        def cached(name: str, tier: kvtier.Tier | None) -> torch.Tensor:
            with self._row(name) as outputs:
                output, usage = cache.generate(
                    self._prompt, salt=str(number), max_new_tokens=NEW_TOKENS, **GREEDY
                )
                outputs.append(output)
            if usage.reasons or list(usage.hit_tokens_by_tier) != ([tier] if tier else []):
                sys.exit(f"The run {name!r} went wrong: {usage}")
            return torch.stack(output.logits)

        with self._row(ONE_PASS) as outputs:
            mask = torch.ones_like(self._prompt)
            options = {"attention_mask": mask, "max_new_tokens": NEW_TOKENS, **GREEDY}
            outputs.append(self._model.generate(self._prompt, **options))
        cold = cached(COLD, None)
        daemon.command("flush")
        from_ram = cached(RAM, kvtier.Tier.RAM)
        daemon.kill()
        daemon.start()
        from_ssd = cached(SSD, kvtier.Tier.SSD)
        if not (torch.equal(from_ram, cold) and torch.equal(from_ssd, cold)):
            sys.exit("A hit changed the logits.")

    @contextlib.contextmanager
    def _row(self, name: str) -> Iterator[list[Any]]:
        """Times and counts at the model itself, the same way with kvtier and without."""
        outputs: list[Any] = []
        sizes: list[int] = []
        ends: list[float] = []

        def note_end(_module: object, _inputs: object, output: Any) -> None:
            output.logits[0, -1, 0].item()  # Waits for a GPU.
            ends.append(time.perf_counter())

        embedding = self._model.get_input_embeddings()
        with (
            embedding.register_forward_pre_hook(
                only_observes(lambda _, inputs: sizes.append(inputs[0].shape[1]))
            ),
            self._model.register_forward_hook(only_observes(note_end)),
        ):
            started = time.perf_counter()
            yield outputs
        (output,) = outputs
        passes = len(ends) - (len(output.logits) - 1)
        self.seconds[name].append(ends[passes - 1] - started)
        text = self._tokenizer.decode(output.sequences[0, self._prompt.shape[1] :])
        print(f"{name:<26}{self.seconds[name][-1]:>8.2f} s{sum(sizes[:passes]):>11}  {text!r}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="NAME")
    parser.add_argument("--tokens", type=positive, default=8000, help="at most the model's context")
    parser.add_argument("--rounds", type=positive, default=5)
    place = parser.add_mutually_exclusive_group()
    place.add_argument("--device", type=torch.device, help="by default cuda, or else cpu")
    place.add_argument(
        "--stand-in",
        action="store_true",
        help="as root: compute on the CPU, but take the device path on a stand-in for the CUDA "
        "driver, with the daemon and the worker as different users in separate namespaces",
    )
    parser.add_argument("--supervised", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--cache", default="1GiB", metavar="SIZE", help="of RAM, and of SSD")
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    add_bin_dir(parser)
    arguments = parser.parse_args()
    if arguments.device is None:
        has_gpu = not arguments.stand_in and torch.cuda.is_available()
        arguments.device = torch.device("cuda" if has_gpu else "cpu")
    return arguments


def load(arguments: argparse.Namespace) -> tuple[Any, Any, torch.Tensor]:
    """The model, its tokenizer, and the start of kvtier's manual as a prompt."""
    transformers.logging.set_verbosity_error()
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            arguments.model, dtype=arguments.dtype
        )
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {arguments.model!r}; name a causal model or its folder.\n{error}")
    manual = "\n".join(page.read_text("utf-8") for page in sorted(ROOT.glob("docs/*/*.md")))
    context = getattr(model.config.get_text_config(), "max_position_embeddings", sys.maxsize)
    tokens = arguments.tokens
    if tokens + NEW_TOKENS > context:  # Whole segments, and a short question's worth after them.
        tokens = (context - NEW_TOKENS - 32) // SEGMENT_TOKENS * SEGMENT_TOKENS + 32
    question = tokenizer(QUESTION, add_special_tokens=False).input_ids
    document = tokenizer(manual).input_ids[: max(0, tokens - len(question))]
    prompt = torch.tensor([document + question])
    if prompt.shape[1] < SEGMENT_TOKENS:
        sys.exit(f"The prompt has {prompt.shape[1]} tokens; a hit needs {SEGMENT_TOKENS}.")
    return model.to(arguments.device), tokenizer, prompt.to(arguments.device)


def print_gpu_paths(daemon: AnyDaemon) -> None:
    paths = daemon.command("status")["gpu_paths"]
    if not paths:
        sys.exit("KV went through host tensors: the daemon's status lists no GPU path.")
    for each in paths:
        because = f", because {each['reason']}" if each["reason"] else ""
        print(f"The restarted daemon's path to {each['device']}: {each['path']}{because}")


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    flags = ("--policy", "lru", "--ram", arguments.cache, "--ssd", arguments.cache)
    if not arguments.stand_in:
        loaded = load(arguments)
        with Daemon(arguments.bin_dir, *flags) as daemon:
            measure(arguments, daemon, *loaded)
    elif arguments.supervised:
        driver.LIBRARY = str(stand_in.driver_dir(arguments.bin_dir) / stand_in.DRIVER)
        with stand_in.RemoteDaemon() as remote:
            measure(arguments, remote, *load(arguments))
    elif obstacle := stand_in.obstacle():
        sys.exit(f"--stand-in cannot run: {obstacle}.")
    else:
        load(arguments)  # The worker's user cannot download into our cache.
        worker = [sys.executable, *sys.argv, "--supervised"]
        sys.exit(stand_in.supervise(arguments.bin_dir, flags, worker))


def measure(
    arguments: argparse.Namespace,
    daemon: AnyDaemon,
    model: Any,
    tokenizer: Any,
    prompt: torch.Tensor,
) -> None:
    bench = Bench(model, tokenizer, prompt)
    as_on_a_gpu: dict[str, Any] = {"gpu": 0, "reproducible": False} if arguments.stand_in else {}
    with kvtier.Client(daemon.runtime_dir) as client:
        try:
            cache = PrefixCache(model, client, tokens_per_segment=SEGMENT_TOKENS, **as_on_a_gpu)
        except UnsupportedError as error:
            sys.exit(str(error))
        logging.getLogger("kvtier").setLevel(logging.ERROR)  # It would warn of each crash.
        cache.generate(prompt[:, :SEGMENT_TOKENS], salt="warm-up", max_new_tokens=2)
        print(f"\n{arguments.model} in {model.dtype} on {model.device}, {prompt.shape[1]} tokens")
        for number in range(arguments.rounds):
            print(f"\n{'':<26}{'TTFT':>10}{'evaluated':>11}  continuation")
            bench.round(cache, daemon, number)
        print()
        if arguments.stand_in or model.device.type == "cuda":
            print_gpu_paths(daemon)

    print("The logits after each hit were bit-identical to those of the run that published.")
    cold = list(map(min, bench.seconds[ONE_PASS], bench.seconds[COLD]))
    for name in (RAM, SSD):
        ratios = [warm / base for warm, base in zip(bench.seconds[name], cold, strict=True)]
        print(f"TTFT {name}, against the faster cold run: {spread(ratios)}")
    if arguments.rounds > 1:
        for name, seconds in bench.seconds.items():
            print(f"Seconds {name}: {spread(seconds)}")


if __name__ == "__main__":
    main()
