"""The connector's half in the scheduler: it looks up, and turns hits and new KV into jobs."""

import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.request import Request

from kvtier import Client, Lease, Namespace, Tier
from kvtier._engines.faults import FaultLog
from kvtier.vllm.adapters import Adapters
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.identity import describe_namespace
from kvtier.vllm.lookups import Lookup, Lookups, keys_of
from kvtier.vllm.messages import LoadJob, RankCache, SaveJob, StepJobs
from kvtier.vllm.plans import UNWANTED, plan_attention_save, plan_load, plan_snapshot_save
from kvtier.vllm.reserved_blocks import ReservedBlocks
from kvtier.vllm.startup import VllmSettings, log
from kvtier.vllm.timings import Timings


@dataclass
class _Progress:
    request: Request
    daemon_id: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    bypasses_cache: bool = False
    lookup: Lookup | None = None
    """Until the request loads or runs."""
    lease: Lease | None = None
    local_tokens: int = 0
    adapter: bytes = b""
    saved: int = 0
    has_tried_load: bool = False
    """Until it runs. A request that comes back from a failed load must not try the same again."""
    is_running: bool = False


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        settings: VllmSettings,
        geometry: Geometry,
        manager: KVCacheManager,
        ranks: Mapping[int, RankCache],
        role: str | None,
    ) -> None:
        self._geometry = geometry
        self._manager = manager
        self._loads, self._saves = role != "kv_producer", role != "kv_consumer"
        self._shards = {rank.worker: shard for shard, rank in ranks.items()}
        spec = describe_namespace(config, settings, geometry, ranks)
        self._client = Client(settings.runtime_dir)
        self._space = self._client.open(spec)
        self._adapters = Adapters()
        self._faults = FaultLog(log)
        self._lookups = Lookups(self._client, settings, self._adapters, self._faults)
        self._timings = Timings(self._client)
        self.reserved = ReservedBlocks(manager.block_pool, len(ranks))
        self._requests: dict[str, _Progress] = {}
        self._jobs = StepJobs()
        if error := self._client.check_daemon():
            log.warning("kvtier: every lookup misses until kvtierd is there: %s", error)
        log.info(
            "kvtier: segments of %d tokens, weights: %s", spec.tokens_per_segment, spec.weights
        )

    def look_up(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that a load would add, or None while the daemon has not answered."""
        state = self._requests.setdefault(request.request_id, _Progress(request))
        state.is_running = False
        if state.bypasses_cache or state.has_tried_load:
            return 0
        size = self._geometry.tokens_per_segment
        loads = self._loads and not request.skip_reading_external_kv
        # One token is left to compute, for its logits.
        hashes = self._hashes(request, (request.num_tokens - 1) // size if loads else 0)
        have = min(local_tokens // size, len(hashes))
        if state.lookup is None or state.lookup.is_outdated(have):
            lora = request.lora_request
            state.lookup = self._lookups.start(self._space, state.daemon_id, hashes, have, lora)
        if state.lookup.future.done():
            answer = state.lookup.future.result()
        elif self._lookups.has_timed_out(state.lookup):
            answer = None
        else:
            return None
        if answer is None:
            state.bypasses_cache, state.lookup, state.lease = True, None, None
            return 0
        if have < state.lookup.have:
            return None  # The answer came just now, for a longer local hit.
        state.adapter, state.saved, state.lease = answer.adapter, answer.stored, answer.lease
        state.local_tokens = local_tokens
        return max(0, answer.lease.length * size - local_tokens) if answer.lease else 0

    def note_allocation(self, request: Request, external_tokens: int) -> None:
        state = self._requests[request.request_id]
        lease, state.lookup = state.lease, None
        if lease is None or not external_tokens:
            state.lease = None
            return
        state.has_tried_load = True
        tables = self._manager.get_blocks(request.request_id).blocks
        end_tokens = state.local_tokens + external_tokens
        segments = plan_load(self._geometry, tables, state.local_tokens, end_tokens, lease.length)
        # The daemon loads whole segments, so what is unwanted of them goes into a spare block.
        pool, spare = self._manager.block_pool, []
        if any(UNWANTED in segment.blocks for segment in segments):
            if pool.get_num_free_blocks():
                spare = pool.get_new_blocks(1)
            else:
                segments = []
        scratch = spare[0].block_id if spare else None
        if scratch is not None:
            for segment in segments:
                segment.blocks[:] = [scratch if b == UNWANTED else b for b in segment.blocks]
        job_id = self.reserved.reserve(segments, lease)
        pool.free_blocks(spare)
        self._jobs.loads.append(LoadJob(job_id, request.request_id, lease.token, segments, scratch))

    def tokens_by_tier(self, request: Request, external_tokens: int) -> Counter[Tier]:
        lease, tokens = self._requests[request.request_id].lease, Counter[Tier]()
        # From the end, because the local hit can cover a part of the lease's start.
        for tier, positions in reversed(lease.hit.tiers if lease else ()):
            left = external_tokens - tokens.total()
            tokens[tier] += min(left, positions * self._geometry.tokens_per_segment)
        return +tokens

    def take_jobs(self, step: SchedulerOutput) -> StepJobs:
        self._timings.note_first_tokens()
        for request_id in step.num_scheduled_tokens:
            state = self._requests[request_id]
            if not state.is_running:
                self._start_running(state)
            if self._saves and not state.bypasses_cache:
                self._save(state, step)
        jobs, self._jobs = self._jobs, StepJobs()
        if jobs.loads or jobs.saves:
            jobs.spec, jobs.shards = self._space.spec, self._shards
            jobs.generation = self._space.generation
        return jobs

    def note_output(self, ended_jobs: Mapping[int, int]) -> None:
        self._timings.note_first_tokens()
        self.reserved.count_ended(ended_jobs)

    def finish(self, request: Request) -> None:
        """A lease that no load has taken over ends with its last reference, here."""
        self._requests.pop(request.request_id, None)
        self._timings.note_end(request, self._space)

    def reset(self) -> None:
        """vLLM's only sign of new weights. Nobody else has them, so the namespace is private."""
        spec = replace(self._space.spec, weights=f"reset {secrets.token_hex(16)}")
        self._space = Namespace(spec)
        for state in self._requests.values():
            state.bypasses_cache, state.lookup, state.lease = True, None, None
        log.warning(
            "kvtier: the cache was reset, so until it restarts this engine hits only what it "
            "stores from now on. If the weights stay the same, pass reset_connector=False"
        )

    def close(self) -> None:
        self._lookups.close()
        self._timings.close()
        self._client.close()

    def _hashes(self, request: Request, length: int) -> list[bytes]:
        """Fewer than `length` if vLLM has not hashed that far."""
        step = self._geometry.hashes_per_segment
        return list(request.block_hashes[step - 1 : length * step : step])

    def _start_running(self, state: _Progress) -> None:
        state.is_running, state.has_tried_load = True, False
        # What a failed load left out is saved again, which fills a hole.
        computed = state.request.num_computed_tokens // self._geometry.tokens_per_segment
        state.saved = min(state.saved, computed)
        if not state.bypasses_cache:
            self._timings.note_start(state.request)

    def _save(self, state: _Progress, step: SchedulerOutput) -> None:
        """Saves the segments that this step's forward pass completes."""
        request, size = state.request, self._geometry.tokens_per_segment
        request_id = request.request_id
        # Draft tokens and placeholders lie beyond `num_tokens`, and have no hash.
        tokens = request.num_computed_tokens + step.num_scheduled_tokens[request_id]
        hashed = len(request.block_hashes) // self._geometry.hashes_per_segment
        positions = range(state.saved, min(tokens // size, hashed))
        if not positions:
            return
        state.saved = positions.stop
        if not self._adapters.is_unchanged(request.lora_request):
            state.bypasses_cache = True
            return
        tables = self._manager.get_blocks(request_id).blocks
        segments = plan_attention_save(self._geometry, tables, positions)
        if block_state := step.kv_connector_block_state:
            offers = block_state.boundary_state_offloads.get(request_id, ())
            # With drafts, a state past the prompt is put in place only after sampling.
            in_prompt = range(
                positions.start, min(positions.stop, request.num_prompt_tokens // size)
            )
            segments += plan_snapshot_save(self._geometry, offers, in_prompt)
        if segments:
            keys = keys_of(self._hashes(request, positions.stop), state.adapter)
            self._jobs.saves.append(SaveJob(self.reserved.reserve(segments), keys, segments))
