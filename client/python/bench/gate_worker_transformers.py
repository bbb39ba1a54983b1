"""The gate's `cpu` and `cuda` backends: a Hugging Face model, through the transformers adapter."""

import hashlib
import os
import queue
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from gate_worker import Answer, Json, prose, work

import kvtier
from kvtier.transformers import PrefixCache
from kvtier.transformers._kv import ModelKv

ATTACH_SECONDS = 60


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
    return model.to(cell["device"]).eval(), torch.tensor(tokenizer(prose()).input_ids)


def prompt_of(pieces: list[list[int]], corpus: torch.Tensor) -> torch.Tensor:
    parts = [corpus[(seed + torch.arange(tokens)) % len(corpus)] for seed, tokens in pieces]
    return torch.cat(parts)[None]


class TransformersEngine:
    def __init__(self, cell: Json) -> None:
        transformers.logging.set_verbosity_error()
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
        self.cpu_threads = torch.get_num_threads() if cell["device"] == "cpu" else None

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

    def attach(self, runtime_dir: str) -> None:
        """Without a daemon the adapter still runs, so that it prefills in the same chunks."""
        if self._client:
            self._client.close()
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

    def answer(self, request: int) -> Answer:
        cache, clock, tokens = self._idle.get(), TokenClock(), self._cell["output_tokens"]
        started = time.perf_counter()
        try:
            output, usage = cache.generate(
                self._prompts[request],
                do_sample=False,
                min_new_tokens=tokens,
                max_new_tokens=tokens,
                output_logits=True,
                return_dict_in_generate=True,
                stopping_criteria=[clock],
            )
        finally:
            self._idle.put(cache)
        digest = hashlib.sha256(bytes_of(torch.stack(output.logits))).hexdigest()
        ttft = clock.times[0] - started
        prefill = ttft - usage.import_seconds - usage.export_seconds
        return Answer(started, clock.times, prefill, usage, digest)


if __name__ == "__main__":
    work(TransformersEngine)
