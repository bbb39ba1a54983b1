"""The namespace: all that changes the KV and that vLLM's block hashes leave out."""

from collections.abc import Mapping
from dataclasses import replace

import vllm
from vllm.config import ModelConfig, VllmConfig

from kvtier import NamespaceSpec
from kvtier._engines.checkpoint import identify_weights
from kvtier._engines.digest import digest_json
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.messages import RankCache
from kvtier.vllm.startup import VllmSettings, log

_MODEL_FIELDS = (
    "convert",
    "disable_sliding_window",
    "dtype",
    "max_model_len",  # LongRoPE chooses its factors by it.
    "model_class_overrides",
    "model_impl",
    "quantization_config",
)
_MEDIA_FIELDS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
_LORA_FIELDS = ("enable_tower_connector_lora", "lora_dtype", "target_modules")


def describe_namespace(
    config: VllmConfig, settings: VllmSettings, geometry: Geometry, ranks: Mapping[int, RankCache]
) -> NamespaceSpec:
    """`ranks` goes by shard number."""
    if len(hosts := {rank.host for rank in ranks.values()}) > 1:
        raise ValueError(
            f"this engine's ranks run on {sorted(hosts)}, but kvtier serves one machine; keep each "
            "engine on one, or run without kvtier"
        )
    model, parallel, draft = config.model_config, config.parallel_config, config.speculative_config
    extras = {
        "model": digest_json(_describe_model(model)),
        "media": digest_json(_pick(model.multimodal_config, _MEDIA_FIELDS)),
        "lora": digest_json(_pick(config.lora_config, _LORA_FIELDS)),
    }
    if draft:
        drafter = draft.draft_model_config
        extras["draft"] = f"{draft.method} {draft.num_speculative_tokens}"
        if drafter and drafter.model != model.model:
            extras["draft_model"] = digest_json(_describe_model(drafter))
            extras["draft_weights"] = settings.weights or _weights(config, drafter)
    dtypes = sorted({dtype for rank in ranks.values() for dtype in rank.dtypes})
    kv_dtype = " ".join([config.cache_config.cache_dtype, *dtypes])
    return NamespaceSpec(
        model=model.model.encode()[-256:].decode(errors="ignore"),
        engine="vllm",
        engine_format=vllm.__version__,
        weights=settings.weights or _weights(config, model),
        quantization=model.quantization or "",
        key_dtype=kv_dtype,
        value_dtype=kv_dtype,
        layout=digest_json([ranks[shard].layout for shard in sorted(ranks)]),
        tokens_per_segment=geometry.tokens_per_segment,
        layer_count=sum(
            rank.layer_count
            for shard, rank in ranks.items()
            if shard % parallel.tensor_parallel_size == 0
        ),
        # The hash root needs no mention: another root gives other keys.
        hash_scheme=(
            f"vllm {config.cache_config.prefix_caching_hash_algo}, {geometry.hashes_per_segment} "
            f"a segment, lookahead {config.num_hash_lookahead_tokens}"
        ),
        tenant=settings.tenant,
        extras=extras,
        groups=[
            replace(each.group, replicated=all(rank.replicated[index] for rank in ranks.values()))
            for index, each in enumerate(geometry.groups)
        ],
        tensor_parallel=parallel.tensor_parallel_size,
        pipeline_parallel=parallel.pipeline_parallel_size,
    )


def _weights(config: VllmConfig, model: ModelConfig) -> str:
    load = config.load_config
    source = model.model_weights or model.model
    return identify_weights(source, model.revision, load.load_format, load.download_dir, log)


def _describe_model(model: ModelConfig) -> object:
    """The Hugging Face config has the rope settings and --hf-overrides."""
    return [model.hf_config.to_dict(), _pick(model, _MODEL_FIELDS)]


def _pick(section: object, names: tuple[str, ...]) -> object:
    return section and {name: getattr(section, name) for name in names}
