"""vLLM's connector interface, passed on to the scheduler's or the rank's half."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import torch
from vllm.config import KVTransferConfig, VllmConfig
from vllm.config.kv_transfer import KVCacheAccess
from vllm.distributed.kv_events import KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request

from kvtier import Tier
from kvtier._engines.hooks import calling
from kvtier._engines.vllm_plugin import register_name
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.messages import EndedJobs, RankCache, StepJobs
from kvtier.vllm.paged_cache import PagedCache, SharedAllocation, device_access
from kvtier.vllm.scheduler import SchedulerSide
from kvtier.vllm.startup import VllmSettings, refuse_unsupported, warn_of_spoiled_hits
from kvtier.vllm.stats import KvtierPromMetrics, KvtierStats, Recorder, stats_of
from kvtier.vllm.worker import WorkerSide

register_name()  # VLLM_PLUGINS may leave the plugin out.


class KvtierConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc, unused-ignore]
    """Whole segments move asynchronously, so the per-layer hooks are idle and CUDA graphs stay."""

    def __init__(
        self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: KVCacheConfig
    ) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        given = self._kv_transfer_config.kv_connector_extra_config
        VllmSettings.check_names(given)
        self._settings = VllmSettings(**given)
        refuse_unsupported(vllm_config)
        self._geometry = Geometry(kv_cache_config, self._settings.tokens_per_segment)
        self._stats = Recorder()
        self._scheduler_side: SchedulerSide | None = None
        self._worker_side: WorkerSide | None = None
        if role == KVConnectorRole.SCHEDULER:
            warn_of_spoiled_hits(vllm_config, self._geometry.tokens_per_segment)

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: KVTransferConfig) -> KVCacheAccess:
        return device_access()

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: KVTransferConfig) -> bool:
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> KvtierStats:
        return stats_of(data)

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> KvtierPromMetrics:
        return KvtierPromMetrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def get_kv_connector_stats(self) -> KvtierStats | None:
        return self._stats.take()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def shutdown(self) -> None:
        for side in (self._scheduler_side, self._worker_side):
            if side:
                side.close()

    # ---- In the scheduler ----

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], KVConnectorHandshakeMetadata]
    ) -> None:
        if self._scheduler_side:  # It comes again, unchanged, after each sleep.
            return
        if (core := calling(EngineCore)) is None:
            raise ValueError(
                "kvtier cannot see updates of the weights outside vLLM's own engine core; run this "
                "engine without kvtier"
            )
        config = self._vllm_config
        ranks = {}
        for (stage, tensor_rank), rank in metadata.items():
            if not isinstance(rank, RankCache):
                raise ValueError(
                    "MultiConnector of vLLM 0.34 passes on only one connector's handshake, and "
                    f"kvtier got a {type(rank).__name__}; use vLLM 0.35 or later for this pair"
                )
            ranks[stage * config.parallel_config.tensor_parallel_size + tensor_rank] = rank
        role = self._kv_transfer_config.kv_role
        self._scheduler_side = SchedulerSide(
            core, self._settings, self._geometry, ranks, role, self._stats
        )

    def on_new_request(self, request: Request) -> None:
        self._scheduler.note_arrival(request)

    def may_load_async(self, request: Request) -> bool:
        return bool(request.num_tokens > self._geometry.tokens_per_segment)

    def get_num_new_matched_tokens(
        self, request: Request, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(
        self, request: Request, blocks: object, num_external_tokens: int
    ) -> None:
        self._scheduler.note_allocation(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Request, num_external_tokens: int
    ) -> dict[CacheHitSource, int]:
        sources = Counter[CacheHitSource]()
        for tier, tokens in self._scheduler.tokens_by_tier(request, num_external_tokens).items():
            sources[CacheHitSource.DISK if tier == Tier.SSD else CacheHitSource.HOST] += tokens
        return dict(sources)

    def build_connector_meta(self, scheduler_output: SchedulerOutput) -> StepJobs:
        return self._scheduler.take_jobs(scheduler_output)

    def update_connector_output(self, connector_output: KVConnectorOutput) -> None:
        ended = connector_output.kv_connector_worker_meta
        self._scheduler.note_output(ended.ranks if isinstance(ended, EndedJobs) else {})

    def request_finished(self, request: Request, block_ids: object) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None  # A running job has its own reference to its blocks.

    def request_finished_all_groups(self, request: Request, block_ids: object) -> tuple[bool, None]:
        return self.request_finished(request, block_ids)

    def has_pending_block_frees(self) -> bool:
        return bool(self._scheduler.reserved.saves())

    def has_pending_push_work(self) -> bool:
        return self._scheduler.wants_a_step()

    def take_events(self) -> list[KVCacheEvent]:
        return self._scheduler.take_events()

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True

    # ---- In each rank ----

    def get_mem_pool_context(self) -> AbstractContextManager[Any] | None:
        return SharedAllocation() if self._vllm_config.device_config.device_type == "cpu" else None

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        cache = PagedCache(self._vllm_config, self._kv_cache_config, kv_caches)
        self._worker_side = WorkerSide(self._settings, cache, self._geometry, self._stats)

    def unregister_kv_caches(self) -> None:
        self._worker.unregister()

    def restore_kv_caches(self) -> None:
        self._worker.register()

    def get_handshake_metadata(self) -> RankCache:
        return self._worker.handshake

    def start_load_kv(self, forward_context: object, **kwargs: Any) -> None:
        self._worker.start_loads(self._jobs())

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(
        self, layer_name: str, kv_layer: torch.Tensor, attn_metadata: object, **kwargs: Any
    ) -> None:
        pass

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._jobs())

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        return self._worker.take_results()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_invalid_blocks()

    def build_connector_worker_meta(self) -> EndedJobs | None:
        return self._worker.take_ended_jobs()

    @property
    def _scheduler(self) -> SchedulerSide:
        assert self._scheduler_side, "vLLM has not passed on the ranks' handshakes"
        return self._scheduler_side

    @property
    def _worker(self) -> WorkerSide:
        assert self._worker_side, "vLLM has not registered its KV cache"
        return self._worker_side

    def _jobs(self) -> StepJobs:
        jobs = self._get_connector_metadata()
        assert isinstance(jobs, StepJobs)
        return jobs
