"""Times kvtier in llama-cpp-python against its targets, beside llama.cpp's own ways to keep KV.

Every ratio is of two arms that take turns within this run. Exits with 1 if a restore changes one
bit of the logits, or if an arm does not do what it is timed for.
"""

import argparse
import contextlib
import ctypes
import io
import itertools
import math
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
import numpy.typing as npt
from timing import ROOT, add_bin_dir, positive, spread

import kvtier.llama_cpp
from kvtier.testing import Daemon

SEGMENT_TOKENS = 64
TURNS, QUESTION_TOKENS, ANSWER_TOKENS = 20, 32, 16
KVTIER, SLOT, DISK = "kvtier", "llama.cpp's slot file", "llama-cpp-python's disk cache"
MIB = 1 << 20


Cost = npt.NDArray[np.float64]
"""Seconds on the clock; CPU seconds, which other programs disturb less, of process and thread."""
WALL, CPU, THREAD = range(3)


def now() -> Cost:
    return np.array([time.perf_counter(), time.process_time(), time.thread_time()])


class Run(NamedTuple):
    tokens: list[int]
    steps: list[Cost]
    """The first is the time to the first token."""
    whole: Cost
    """Until the call returned, so with kvtier's export."""
    first_logits: bytes


def generate(llm: Any, prompt: list[int], count: int) -> Run:
    tokens, logits, times = [], b"", [now()]
    with contextlib.closing(llm.generate(prompt, temp=0)) as steps:
        for token in itertools.islice(steps, count):
            times.append(now())
            tokens.append(token)
            address = llama_cpp.llama_get_logits_ith(llm.ctx, -1)
            logits = logits or ctypes.string_at(address, 4 * llm.n_vocab())
    return Run(tokens, list(np.diff(times, axis=0)), now() - times[0], logits)


def timed(work: Callable[..., object], *arguments: Any) -> Cost:
    began = now()
    work(*arguments)
    return now() - began


def require(condition: object, what: str) -> None:
    if not condition:
        sys.exit(f"The run went wrong: {what}")


class OwnStores:
    """What llama.cpp offers without kvtier. llama-server saves a slot with the same calls."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.slot = folder / "slot"
        self.disk = llama_cpp.LlamaDiskCache(str(folder / "disk"), capacity_bytes=1 << 40)

    def save_slot(self, llm: Any) -> None:
        tokens = np.ctypeslib.as_ctypes(llm.input_ids[: llm.n_tokens])
        path = bytes(self.slot)
        require(llama_cpp.llama_state_seq_save_file(llm.ctx, path, 0, tokens, len(tokens)), SLOT)

    def load_slot(self, llm: Any, _: list[int]) -> None:
        tokens, count = np.ctypeslib.as_ctypes(llm.input_ids), ctypes.c_size_t()
        arguments = bytes(self.slot), 0, tokens, len(tokens), ctypes.byref(count)
        require(llama_cpp.llama_state_seq_load_file(llm.ctx, *arguments), SLOT)
        llm.n_tokens = count.value

    def save_disk(self, llm: Any) -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # It logs every write.
            self.disk[llm.input_ids[: llm.n_tokens].tolist()] = llm.save_state()

    def load_disk(self, llm: Any, prompt: list[int]) -> None:
        llm.load_state(self.disk[prompt])

    def leave_page_cache(self) -> None:
        """So that a load reads the SSD, as kvtier's does."""
        for path in filter(Path.is_file, self._folder.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Bench:
    def __init__(self, options: argparse.Namespace, daemon: Daemon) -> None:
        self._options, self._daemon = options, daemon
        self._stores = OwnStores(daemon.directory / "own")
        self._plain = self._load()
        pages = sorted((ROOT / "docs").rglob("*.md"))
        text = self._plain.tokenize(b"".join(page.read_bytes() for page in pages))
        require(len(text) > 2 * options.tokens, "the manual is too short for this prompt")
        self._text: list[int] = text
        self._prompt = self._text[: options.tokens]
        self._llm = self._load()

    def close(self) -> None:
        self._llm.close()

    def first_token(self) -> None:
        costs: defaultdict[str, list[Cost]] = defaultdict(list)
        parts: defaultdict[str, list[float]] = defaultdict(list)
        for number in range(self._options.rounds):
            self._daemon.command("clear", "--yes")
            self._llm.close()
            self._plain, self._llm = self._load(), self._load()
            self._attach()
            runs = {}
            for llm in (self._plain, self._llm)[:: -1 if number % 2 else 1]:
                runs[llm] = generate(llm, self._prompt, 1)
                self._settle()
            cold, miss, usage = runs[self._plain], runs[self._llm], self._cache.usage
            require(usage.published_tokens and not usage.restored_tokens, f"a miss: {usage}")
            require(miss.first_logits == cold.first_logits, "the logits of a miss differ")
            costs["cold"].append(cold.whole)
            costs["miss"].append(miss.steps[0])
            costs["miss, with its export"].append(miss.whole)
            parts["a miss, outside llama.cpp's prefill"].append(
                miss.whole[WALL] - usage.prefill_seconds
            )

            self._llm.close()
            self._daemon.start()
            self._llm = self._load()
            attaching = timed(self._attach)
            hit, usage = generate(self._llm, self._prompt, 1), self._cache.usage
            require(list(usage.hit_tokens_by_tier) == [kvtier.Tier.SSD], f"a hit: {usage}")
            require(hit.first_logits == cold.first_logits, "the logits of a hit differ")
            costs[f"{KVTIER}, from SSD after kill -9"].append(hit.steps[0])
            parts[f"a hit, restoring {usage.restored_tokens} tokens"].append(usage.import_seconds)
            for name, cost in self._own_first_tokens():
                costs[f"{name}, from SSD"].append(cost)
            costs["attach, once for each process"].append(attaching)

        print(
            f"\nFirst token of {len(self._prompt)}: seconds; their ratio to the round's cold run;"
        )
        print("that of CPU seconds. Targets: 1.02 for a miss, and 0.05 for kvtier from SSD")
        colds = np.array(costs["cold"])
        for name, each in costs.items():
            _print_row(name, np.array(each)[:, WALL], *(each / colds).T[[WALL, CPU]])
        for name, seconds in parts.items():
            _print_row(name, seconds, seconds / colds[:, WALL])

    def decode(self) -> None:
        """One Llama decodes while another in its process publishes a context that is all new."""
        whole = len(self._prompt) // SEGMENT_TOKENS * SEGMENT_TOKENS
        prompt = self._prompt[:whole]

        def open_request() -> Any:
            """Closing it starts the publish."""
            self._daemon.command("clear", "--yes")
            self._llm.n_tokens = whole - 1  # One token then completes the last segment anew.
            next(request := self._llm.generate(prompt, temp=0))
            return request

        def time_writing() -> float:
            open_request().close()
            return float(timed(self._settle)[WALL])

        write_seconds = statistics.median(time_writing() for _ in range(3))
        step = np.median(generate(self._plain, prompt, 5).steps, axis=0)[WALL]
        count = min(math.ceil(write_seconds / step), SEGMENT_TOKENS // 3)
        quiet: list[Cost] = []
        control: list[Cost] = []
        writing: list[Cost] = []
        while len(writing) < self._options.steps:
            request = open_request()
            next(decoder := self._plain.generate(prompt, temp=0))
            for arm in (control, quiet, writing):
                if arm is writing:
                    request.close()
                arm += [timed(next, decoder) for _ in range(count)]
            self._settle()
            require(self._cache.usage.published_tokens == whole, f"a publish: {self._cache.usage}")

        print(f"\nDecode steps: {len(quiet)} in each arm, in blocks of {count}, which cover the")
        print(f"{write_seconds:.2f} s from the export of {whole} tokens until they are on the SSD.")
        print("ms without writes; ratio while writing; ratio of a second arm without writes, which")
        print("shows the noise. Target: 1.05 for p99 on the clock")
        kinds = {"clock": WALL, "thread's CPU": THREAD}
        for (name, kind), percent in itertools.product(kinds.items(), (50, 99)):
            alone, beside, again = (
                np.percentile(arm, percent, axis=0)[kind] for arm in (quiet, writing, control)
            )
            ratios = f"{beside / alone:8.3f}{again / alone:8.3f}"
            print(f"  {name:14}p{percent}{1000 * alone:8.1f}{ratios}")

    def conversation(self) -> None:
        """It starts with most of the prompt as its system prompt, and ends at about its length."""
        stores, llm = self._stores, self._llm
        self._daemon.command("clear", "--yes")
        stores.disk.cache.clear()
        written_before = self._ssd()["written_bytes"]
        history = self._prompt[: -TURNS * (QUESTION_TOKENS + ANSWER_TOKENS)]
        seconds: defaultdict[str, list[float]] = defaultdict(list)
        slot_written = 0
        for turn in range(TURNS):
            history += self._text[::-1][turn * QUESTION_TOKENS :][:QUESTION_TOKENS]
            history += generate(llm, history, ANSWER_TOKENS).tokens
            seconds[KVTIER].append(self._cache.usage.export_seconds)
            self._settle()
            seconds[SLOT].append(timed(stores.save_slot, llm)[WALL])
            seconds[DISK].append(timed(stores.save_disk, llm)[WALL])
            slot_written += stores.slot.stat().st_size
        ssd = self._ssd()
        sizes = {
            KVTIER: (ssd["written_bytes"] - written_before, ssd["used_bytes"]),
            SLOT: (slot_written, stores.slot.stat().st_size),
            DISK: (stores.disk.cache_size,) * 2,
        }
        print(f"\n{TURNS} turns, to {len(history)} tokens: seconds for which saving holds up the")
        print("engine, in all; MiB written; MiB kept")
        for name, (written, kept) in sizes.items():
            print(f"  {name:32}{sum(seconds[name]):8.2f}{written / MIB:8.0f}{kept / MIB:8.0f}")

    def _own_first_tokens(self) -> Iterator[tuple[str, Cost]]:
        stores = self._stores
        stores.save_slot(self._plain)
        stores.save_disk(self._plain)
        for name, load in ((SLOT, stores.load_slot), (DISK, stores.load_disk)):
            with contextlib.closing(self._load()) as llm:
                stores.leave_page_cache()
                loading = timed(load, llm, self._prompt)
                require(llm.n_tokens == len(self._prompt), name)
                yield name, loading + generate(llm, self._prompt, 1).whole

    def _load(self) -> Any:
        options = self._options
        llm = llama_cpp.Llama(
            str(options.model),
            n_ctx=options.tokens + 256,
            n_threads=options.threads,
            n_threads_batch=options.prefill_threads,
            flash_attn=options.flash_attn,
            verbose=False,
        )
        llm.eval(range(8))  # Every arm has touched the weights before it is timed.
        llm.reset()
        return llm

    def _attach(self) -> None:
        self._cache = kvtier.llama_cpp.attach(self._llm, runtime_dir=str(self._daemon.runtime_dir))
        require(not self._cache.unsupported, str(self._cache.unsupported))

    def _settle(self) -> None:
        self._cache.flush()
        self._daemon.command("flush")

    def _ssd(self) -> Any:
        return next(t for t in self._daemon.command("status")["tiers"] if t["name"] == "ssd")


def _print_row(name: str, *columns: Any) -> None:
    print(f"  {name:42}" + "".join(f"{spread(list(column)):30}" for column in columns))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file; tools/make_gguf.py makes one")
    # At this length a hit computes the most: 79 tokens.
    parser.add_argument("--tokens", type=positive, default=4047, help="in the prompt")
    parser.add_argument("--rounds", type=positive, default=3, help="of the first token")
    parser.add_argument("--steps", type=positive, default=500, help="decode steps in each arm")
    parser.add_argument("--threads", type=positive, help="that decode; half the cores by default")
    parser.add_argument("--prefill-threads", type=positive, help="all the cores by default")
    parser.add_argument(
        "--flash-attn",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="on by default, because a slower prefill flatters a cache",
    )
    add_bin_dir(parser)
    options = parser.parse_args()
    if options.tokens < 1024:
        parser.error(f"--tokens is {options.tokens}; {TURNS} turns need at least 1024")
    print(llama_cpp.llama_print_system_info().decode())
    print(f"load average {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")
    flags = ("--policy", "lru", "--ram", "1GiB", "--ssd", "2GiB")
    with (
        Daemon(options.bin_dir, *flags) as daemon,
        contextlib.closing(Bench(options, daemon)) as bench,
    ):
        bench.first_token()
        bench.decode()
        bench.conversation()


if __name__ == "__main__":
    main()
