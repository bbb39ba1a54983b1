"""The namespace of a Llama: everything but the prompt and the adapters that changes its KV."""

from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from kvtier._engines.checkpoint import process_start_ns
from kvtier._engines.digest import digest_json
from kvtier._engines.settings import Settings
from kvtier.keys import TOKEN_HASH_SCHEME
from kvtier.llama_cpp import _watch
from kvtier.llama_cpp._files import LoadedFiles, build_digest, parts_of
from kvtier.llama_cpp._memory import Memory
from kvtier.namespace import NamespaceSpec

_ROPE = (
    "rope_scaling_type",
    "rope_freq_base",
    "rope_freq_scale",
    "yarn_ext_factor",
    "yarn_attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
    "yarn_orig_ctx",
)


class Identity:
    """Raises Uncacheable if the model's files cannot tell what was loaded."""

    def __init__(self, llm: Any, settings: Settings) -> None:
        self._settings = settings
        self._build = build_digest()
        # What was loaded before the watch began was at least loaded after the process did.
        unseen = _watch.Load(Path(llm.model_path), process_start_ns())
        load = _watch.model_loads.get(llm.model, unseen)
        parts = parts_of(load.path, int(llm.metadata.get("split.count", 1)))
        self.files = LoadedFiles([] if settings.weights else parts, load.started_ns)
        context = _watch.watched(llm.ctx)
        if llm.lora_path and context.loras is None:
            lora = _watch.lora_digest(unseen._replace(path=Path(llm.lora_path)))
            context.loras = [(lora, float(np.float32(llm.lora_scale)))]

    def spec(self, llm: Any, memory: Memory, tokens_per_segment: int) -> NamespaceSpec:
        params, named = llm.context_params, self._settings.weights
        name = llm.metadata.get("general.name") or llm.metadata["general.architecture"]
        return NamespaceSpec(
            model=name[:64],
            engine="llama.cpp",
            engine_format=f"{llama_cpp.__version__} {self._build}",
            weights=f"named {named}" if named else f"xxh3 {self.files.digest}",
            key_dtype=f"ggml type {params.type_k}",
            value_dtype=f"ggml type {params.type_v}",
            rope=" ".join(f"{field}={getattr(params, field)}" for field in _ROPE),
            layout=f"sequence state, flash_attn_type={params.flash_attn_type}",
            tokens_per_segment=tokens_per_segment,
            hash_scheme=TOKEN_HASH_SCHEME,
            tenant=self._settings.tenant,
            extras={
                "kv_overrides": digest_json(sorted((llm.kv_overrides or {}).items())),
                "probe": memory.fingerprint,
                "adapters_of_probe": memory.watched.adapters().hex(),
            },
        )
