"""The real-model backend of `kvtier-bench gate`, which carries this file and runs it with -c.

Standard input is a socket. Each line of JSON on it gets one in reply: first the cell, and then
orders to attach to a daemon or to serve requests. On an error it exits, saying why in one line.
"""

import gc
import hashlib
import itertools
import json
import logging
import os
import queue
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import kvtier
from kvtier.transformers import PrefixCache
from kvtier.transformers._kv import ModelKv

Json = dict[str, Any]

ATTACH_SECONDS = 60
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
# How the adapter's reasons begin when the daemon did answer.
ANSWERS = ("the policy declined", "the restore ended early", "the publish ended early")


def microseconds(seconds: float) -> int:
    return round(seconds * 1e6)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data


class TokenClock(transformers.StoppingCriteria):
    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> Any:
        input_ids[0, -1].item()  # Waits for a GPU.
        self.times.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


def load_model(cell: Json) -> tuple[Any, torch.Tensor]:
    """The model, and tokens to cut prompts from: prose where it has a tokenizer, for real KV."""
    models: Any = transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    if cell["config"]:
        config = transformers.AutoConfig.for_model(**cell["config"])
        corpus = torch.randint(config.get_text_config().vocab_size, (1 << 20,))
        with torch.device(cell["device"]):
            return models.from_config(config, dtype=getattr(torch, cell["dtype"])).eval(), corpus
    model = models.from_pretrained(cell["model"], dtype=cell["dtype"])
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(cell["model"])
    prose = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    return model.to(cell["device"]).eval(), torch.tensor(tokenizer(prose).input_ids)


def prompt_of(pieces: list[list[int]], corpus: torch.Tensor) -> torch.Tensor:
    parts = [corpus[(seed + torch.arange(tokens)) % len(corpus)] for seed, tokens in pieces]
    return torch.cat(parts)[None]


class Worker:
    def __init__(self, cell: Json) -> None:
        if cell["device"] == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch finds no GPU")
        if cell["threads"]:
            torch.set_num_threads(cell["threads"])
        self._cell = cell
        self._model, corpus = load_model(cell)
        self._prompts = [prompt_of(pieces, corpus) for pieces in cell["prompts"]]
        longest = max(prompt.shape[1] for prompt in self._prompts) + cell["output_tokens"]
        config = self._model.config.get_text_config()
        if longest > (context := getattr(config, "max_position_embeddings", longest)):
            raise ValueError(f"a request has {longest} tokens, and the model's context {context}")

        digest = hashlib.sha256()
        for tensor in [*self._model.state_dict().values(), *self._prompts]:
            digest.update(bytes_of(tensor))
        self._sha256 = digest.hexdigest()
        self._client: kvtier.Client | None = None
        self._idle: queue.SimpleQueue[PrefixCache] = queue.SimpleQueue()
        self._has_daemon = False
        self._threads = ThreadPoolExecutor(cell["concurrency"])

    @torch.no_grad()
    def describe(self) -> Json:
        model = self._model
        kv = ModelKv(model, self._cell["segment_tokens"])
        one_token = kv.forward(kv.new_cache(), self._prompts[0][:, :1])
        name = self._cell["model"]
        on_cpu = model.device.type == "cpu"
        device = "the CPU" if on_cpu else torch.cuda.get_device_name(model.device)
        return {
            "description": f"{Path(name).name if os.path.isabs(name) else name}"
            f"{' with random weights' if self._cell['config'] else ''} in {self._cell['dtype']} "
            f"on {device}; torch {torch.__version__} (threads: {torch.get_num_threads()}), "
            f"transformers {transformers.__version__}",
            "sha256": self._sha256,
            "bytes_per_token": sum(states.nbytes for pair in one_token.values() for states in pair),
        }

    def attach(self, runtime_dir: str) -> Json:
        """Without a daemon the adapter still runs, so that it prefills in the same chunks."""
        if self._client:
            self._client.close()
        self._has_daemon = bool(runtime_dir)
        self._client = kvtier.Client(runtime_dir or os.devnull)
        if runtime_dir:
            self._client.check_daemon(ATTACH_SECONDS)  # A failure shows as the requests' fault.
        self._idle = queue.SimpleQueue()
        step = self._cell["segment_tokens"]
        for _ in range(self._cell["concurrency"]):
            self._idle.put(
                PrefixCache(
                    self._model,
                    self._client,
                    tokens_per_segment=step,
                    weights=self._sha256,
                    reproducible=True,  # The gate compares the logits of all arms, bit for bit.
                )
            )
        gc.collect()
        return {}

    def serve(self, first: int, end: int) -> Json:
        started, cpu_before = time.perf_counter(), time.process_time()
        served = list(self._threads.map(self._request, self._prompts[first:end]))
        wall, cpu = time.perf_counter() - started, time.process_time() - cpu_before
        on_cpu = self._model.device.type == "cpu"
        return {
            "first": first,
            "wall_us": microseconds(wall),
            "cpu_us": microseconds(cpu),
            "device_busy_us": microseconds(cpu / torch.get_num_threads()) if on_cpu else -1,
            "decode_us": [step for request in served for step in request["decode_us"]],
            **{column: [request[column] for request in served] for column in COLUMNS},
        }

    def _request(self, prompt: torch.Tensor) -> Json:
        cache, clock, tokens = self._idle.get(), TokenClock(), self._cell["output_tokens"]
        started = time.perf_counter()
        try:
            output, usage = cache.generate(
                prompt,
                do_sample=False,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                output_logits=True,
                return_dict_in_generate=True,
                stopping_criteria=[clock],
            )
        finally:
            self._idle.put(cache)
        steps = [after - before for before, after in itertools.pairwise(clock.times)]
        faults = [reason for reason in usage.reasons if not reason.startswith(ANSWERS)]
        ttft = clock.times[0] - started
        return {
            "prompt_tokens": usage.prompt_tokens,
            "restored_tokens": usage.restored_tokens,
            "hit_tokens": [usage.hit_tokens_by_tier.get(tier, 0) for tier in TIERS],
            "ttft_us": microseconds(ttft),
            "tpot_us": microseconds(sum(steps) / len(steps)),
            "prefill_us": microseconds(ttft - usage.import_seconds - usage.export_seconds),
            "fault": faults[0] if faults and self._has_daemon else "",
            "output": hashlib.sha256(bytes_of(torch.stack(output.logits))).hexdigest()[:16],
            "decode_us": [microseconds(step) for step in steps],
        }


def main() -> None:
    logging.getLogger("kvtier").setLevel(logging.ERROR)  # It would warn of each intended crash.
    transformers.logging.set_verbosity_error()
    with socket.socket(fileno=0) as link, link.makefile("r", encoding="utf-8") as lines:

        def reply(message: Json) -> None:
            link.sendall(json.dumps(message).encode() + b"\n")

        worker = Worker(json.loads(lines.readline()))
        gc.freeze()  # Or a collection that walks all of torch would land in some decode step.
        reply(worker.describe())
        for order in map(json.loads, lines):
            reply(worker.attach(order["attach"]) if "attach" in order else worker.serve(**order))


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(" ".join(f"{type(error).__name__}: {error}".split()))
