"""The namespace of each host pool: all that changes its bytes and that SGLang's keys leave out."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sglang
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.runtime_context import get_context, process_model_config

from kvtier import Group, HitRule, NamespaceSpec
from kvtier._engines.checkpoint import identify_weights
from kvtier._engines.digest import digest_json
from kvtier._engines.settings import Settings
from kvtier.sglang.startup import is_replicated, log

# Each backend and flag here can change the values or the order of the bytes that a page has.
_ARGUMENTS = (
    "attention_backend",
    "context_length",
    "decode_attention_backend",
    "indexer_kv_cache_dtype",
    "lora_target_modules",
    "mamba_ssm_dtype",
    "mm_process_config",
    "model_impl",
    "prefill_attention_backend",
    "quantization_param_path",
    "speculative_algorithm",
    "speculative_num_steps",
    "weight_version",
)

# The namespaces of one server differ in these. Another pool or stage also has another shape.
_PLACES = {"extras.rank", "extras.context", "extras.stage", "extras.pool"}
_PLACES_WITH_A_SHAPE = {"extras.stage", "extras.pool"}
_SHAPE = {"layout", "first_layer", "groups"}


def describe_model(config: HiCacheStorageConfig, settings: Settings) -> NamespaceSpec:
    """What all of this rank's pools have in common."""
    model, arguments = process_model_config(), get_context().resolved_server_args_dict()
    path, draft = arguments["model_path"], arguments["speculative_draft_model_path"]

    def weights(name: str, revision: str | None) -> str:
        source = arguments["load_format"], arguments["download_dir"]
        return settings.weights or identify_weights(name, revision, *source, log)

    # Keys know these by name and path. An adapter that is loaded later gets a random id.
    adapters = [each["lora_path"] for each in arguments["lora_paths"] or ()]
    extras = {
        "model": digest_json([model.hf_config.to_dict(), model.dtype, config.model_name]),
        "arguments": digest_json({name: arguments.get(name) for name in _ARGUMENTS}),
        "stage": f"{config.pp_rank} of {config.pp_size}",
        "context": f"{config.attn_cp_rank} of {config.attn_cp_size}",
        "adapters": digest_json(
            [identify_weights(each, None, "auto", None, log) for each in adapters]
        ),
    }
    if draft:
        extras["draft"] = weights(draft, arguments["speculative_draft_model_revision"])
    kv_dtype = arguments["kv_cache_dtype"]
    return NamespaceSpec(
        model=path.encode()[-256:].decode(errors="ignore"),
        engine="sglang",
        engine_format=sglang.__version__,
        weights=weights(path, arguments["revision"]),
        quantization=model.quantization or "",
        key_dtype=kv_dtype,
        value_dtype=kv_dtype,
        tokens_per_segment=1,
        hash_scheme="sglang",
        tenant=settings.tenant,
        extras=extras,
    )


def describe_pool(
    model: NamespaceSpec, config: HiCacheStorageConfig, name: str, pool: Any, runs: Sequence[int]
) -> NamespaceSpec:
    """Each rank has its own namespaces, as SGLang itself takes the shortest of the ranks' hits.

    `runs` has the sizes of the pieces of one page.
    """
    # With MLA, only recurrent state and an ordinary draft model differ between the ranks.
    is_shared = is_replicated(config) and not (
        name == "mamba" or isinstance(pool, MHATokenToKVPoolHost)
    )
    rank = "all" if is_shared else config.tp_rank
    return replace(
        model,
        layout=digest_json([type(pool).__name__, pool.layout, pool.dtype, runs]),
        tokens_per_segment=get_context().config_leaf("page_size") or pool.page_size,
        first_layer=getattr(pool, "start_layer", 0) or 0,
        extras={**model.extras, "pool": name, "rank": f"{rank} of {config.tp_size}"},
        groups=[_group(name, pool.page_size)],
    )


def is_drift(fields: Sequence[str]) -> bool:
    """False if a namespace that differs in these could be this server's other rank or pool."""
    usual = _PLACES | _SHAPE if _PLACES_WITH_A_SHAPE.intersection(fields) else _PLACES
    return not (fields and usual.issuperset(fields))


def _group(name: str, page_tokens: int) -> Group:
    if name == "mamba":
        return Group(HitRule.SNAPSHOT)
    if "swa" not in name:
        return Group()
    if not (window := process_model_config().sliding_window_size):
        raise ValueError(
            f"the model's config has no sliding_window for the {name} pool; run without kvtier"
        )
    return Group(HitRule.TRAILING_WINDOW, math.ceil(window / page_tokens))
