"""The connector's settings, and what it refuses or warns of before the first request."""

from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed

from kvtier._engines.settings import Settings

log = init_logger("vllm.kvtier")  # vLLM shows only the loggers under its own.


@dataclass(frozen=True, kw_only=True)
class VllmSettings(Settings):
    tokens_per_segment: int | None = None
    keep_tokens: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        tokens = self.tokens_per_segment
        if tokens is not None and (type(tokens) is not int or tokens < 1):
            raise ValueError(f"kvtier's tokens_per_segment is {tokens!r}; pass a count above 0")
        if type(self.keep_tokens) is not bool:
            raise ValueError(f"kvtier's keep_tokens is {self.keep_tokens!r}; pass true or false")


def refuse_failing_loads(engine_config: VllmConfig) -> None:
    """Takes the engine's configuration. MultiConnector gives a child one that nothing reads."""
    transfer = engine_config.kv_transfer_config
    if transfer and transfer.kv_load_failure_policy != "recompute":
        raise ValueError(
            f"kv_load_failure_policy is {transfer.kv_load_failure_policy!r}, so a cache fault "
            'would fail the request; add "kv_load_failure_policy": "recompute" beside '
            f'"kv_connector": "{transfer.kv_connector}"'
        )


def refuse_unsupported(config: VllmConfig) -> None:
    """Raises ValueError for a set-up in which a hit could be wrong."""
    model, parallel = config.model_config, config.parallel_config
    unsupported = {
        "--decode-context-parallel-size above 1": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size above 1": parallel.prefill_context_parallel_size > 1,
        "the external_launcher executor, whose schedulers could disagree on a hit": (
            parallel.distributed_executor_backend == "external_launcher"
        ),
        f"{model.architecture}, whose KV depends on later tokens or is not reusable": (
            model.attn_type not in ("decoder", "hybrid", "attention_free")
            or model.is_diffusion
            or config.attention_config.use_non_causal
        ),
    }
    for feature, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"kvtier does not support {feature}; run without one of the two")
    # vLLM's CPU backend also turns both off, for MLA, which is causal.
    if not (
        config.cache_config.enable_prefix_caching
        or config.scheduler_config.enable_chunked_prefill
        or model.use_mla
    ):
        raise ValueError(
            "prefix caching and chunked prefill are both off, which is how vLLM marks a model "
            "whose KV depends on later tokens; turn either on, or run without kvtier"
        )


def warn_of_spoiled_hits(config: VllmConfig, tokens_per_segment: int) -> None:
    algorithm = config.cache_config.prefix_caching_hash_algo
    hash_function = get_hash_fn_by_name(algorithm)
    if resolve_none_hash_seed(hash_function) != resolve_none_hash_seed(hash_function):
        log.warning(
            "kvtier: the hash root of --prefix-caching-hash-algo %s is random, so nothing will hit "
            "after a restart or in another engine; set PYTHONHASHSEED or use sha256",
            algorithm,
        )
    if tokens_per_segment >= config.model_config.max_model_len:
        log.warning(
            "kvtier: a segment of %d tokens does not fit below --max-model-len %d, so nothing will "
            "hit; lower tokens_per_segment",
            tokens_per_segment,
            config.model_config.max_model_len,
        )
    if (transfer := config.kv_transfer_config) and transfer.kv_role != "kv_both":
        log.warning(
            "kvtier: kv_role is %s, so this engine never %s; use kv_both for that",
            transfer.kv_role,
            "loads" if transfer.kv_role == "kv_producer" else "saves",
        )
