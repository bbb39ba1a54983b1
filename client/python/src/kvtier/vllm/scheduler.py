"""The connector's half in the scheduler: it looks up, and turns hits and new KV into jobs."""

import contextlib
import itertools
import pickle
import secrets
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from vllm.distributed.kv_events import BlockStored, KVCacheEvent
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvtier import Client, Code, Hint, Namespace, Tier
from kvtier._engines.faults import FaultLog
from kvtier._engines.hooks import wrapped
from kvtier.vllm.engine_watch import EngineWatch
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.held_saves import VLLM_KEEPS_FAILED_BLOCKS, HeldSaves
from kvtier.vllm.identity import describe_namespace
from kvtier.vllm.keys import RequestKeys
from kvtier.vllm.lookups import Lookups, Question
from kvtier.vllm.media import Media
from kvtier.vllm.messages import LoadJob, RankCache, SaveJob, StepJobs
from kvtier.vllm.next_step import NextStep
from kvtier.vllm.notes import NoteFormat
from kvtier.vllm.plans import UNWANTED, plan_attention_save, plan_load, plan_snapshot_save
from kvtier.vllm.progress import Progress
from kvtier.vllm.reserved_blocks import ReservedBlocks
from kvtier.vllm.router_events import RouterEvents
from kvtier.vllm.startup import VllmSettings, log, refuse_failing_loads
from kvtier.vllm.stats import Recorder
from kvtier.vllm.timings import Timings
from kvtier.vllm.worker import end_saves_in_rank


class SchedulerSide:
    def __init__(
        self,
        core: EngineCore,
        settings: VllmSettings,
        geometry: Geometry,
        ranks: Mapping[int, RankCache],
        role: str | None,
        stats: Recorder,
    ) -> None:
        config = core.vllm_config
        scheduler: Any = core.scheduler
        refuse_failing_loads(config)
        spec = describe_namespace(config, settings, geometry, ranks)
        self._geometry = geometry
        self._manager: KVCacheManager = scheduler.kv_cache_manager
        self._loads, self._saves = role != "kv_producer", role != "kv_consumer"
        self._shards = {rank.worker: shard for shard, rank in ranks.items()}
        self._faults = FaultLog(log)
        self._stats = stats
        self._cleanup = contextlib.ExitStack()
        self._client = self._cleanup.enter_context(Client(settings.runtime_dir))
        self._base_space = self._space = self._client.open(spec)
        """For the weights that the engine started with, and for those that it has now."""
        self._pickled_spec = pickle.dumps(spec)
        self._watch = EngineWatch(core, self._reset_prefix_cache, self._faults)
        pool = self._manager.block_pool
        self._media = Media(config, pool.num_gpu_blocks, self._watch.encoder_cache, self._faults)
        gpus = [ranks[shard].gpu for shard in sorted(ranks)]
        self._lookups = Lookups(self._client, settings, gpus, self._faults, stats)
        self._timings = Timings(self._client)
        for part in (self._watch, self._lookups, self._timings):
            self._cleanup.callback(part.close)
        self._keeps_tokens = settings.keep_tokens
        self._notes = NoteFormat(geometry, pool, self._watch.adapters)
        self._routers: RouterEvents | None = None
        if scheduler.enable_kv_cache_events and self._loads:
            self._routers = RouterEvents(
                core, self._client, self._notes, self._watch.adapters, self._faults
            )
            self._cleanup.callback(self._routers.close)
            self._routers.follow(self._space)
        self.reserved = ReservedBlocks(pool, len(ranks))
        self._requests: dict[str, Progress] = {}
        self._daemon_ids = itertools.count()
        self._next_step = NextStep(scheduler)
        self._next_step.begin()
        self._jobs = StepJobs()
        self._held = HeldSaves(self._discard)
        self._has_siblings = isinstance(scheduler.connector, MultiConnector)
        self._holds_saves = self._has_siblings or config.parallel_config.enable_fault_tolerance
        if self._holds_saves:
            hook = wrapped(scheduler, "update_from_output", self._held.around_update)
            self._cleanup.enter_context(hook)
        if error := self._client.check_daemon():
            log.warning("kvtier: every lookup misses until kvtierd is there: %s", error)
        log.info(
            "kvtier: segments of %d tokens, weights: %s", spec.tokens_per_segment, spec.weights
        )

    def note_arrival(self, request: Request) -> None:
        if self._next_step.has_room():
            self._look_ahead(request)

    def look_up(self, request: Request, local_tokens: int) -> int | None:
        """The tokens that a load would add, or None while the daemon has not answered."""
        self._check_weights()
        state = self._progress(request)
        state.is_running, state.local_tokens, state.loaded_tokens = False, local_tokens, 0
        self._avoid_stale_blocks(state, local_tokens)
        if state.has_tried_load and state.yields_after_failed_load():
            return None
        tokens = 0 if state.bypasses_cache or state.has_tried_load else self._hit(state)
        state.is_answered |= tokens is not None
        return tokens

    def note_allocation(self, request: Request, external_tokens: int) -> None:
        state = self._progress(request)
        self._watch.prefix_cache.is_empty, state.is_answered = False, True
        lease, state.lookup = state.lease, None
        if lease is None or not external_tokens:
            state.lease = None
            return
        state.has_tried_load, state.has_yielded = True, False
        tables = self._manager.get_blocks(request.request_id).blocks
        state.loaded_tokens = external_tokens
        for tier, tokens in self.tokens_by_tier(request, external_tokens).items():
            self._stats.add("hit_tokens", tier.name, tokens)
        end_tokens = state.local_tokens + external_tokens
        segments = plan_load(self._geometry, tables, state.local_tokens, end_tokens, lease.length)
        # The daemon loads whole segments, so what is unwanted of them goes into a spare block.
        pool, spare = self._manager.block_pool, []
        if any(UNWANTED in blocks for _, _, blocks in segments):
            if pool.get_num_free_blocks():
                spare = pool.get_new_blocks(1)
            else:
                segments = []
        scratch = spare[0].block_id if spare else None
        if scratch is not None:
            for _, _, blocks in segments:
                blocks[:] = [scratch if block == UNWANTED else block for block in blocks]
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

    def take_events(self) -> list[KVCacheEvent]:
        events = self._routers.take() if self._routers else []
        for event in events:
            self._stats.add(
                "router_events", "stored" if isinstance(event, BlockStored) else "removed"
            )
        return events

    def wants_a_step(self) -> bool:
        return bool(self.reserved or (self._routers and self._routers.want_a_step()))

    def take_jobs(self, step: SchedulerOutput) -> StepJobs:
        self._timings.note_first_tokens()
        if self._held.has_lost_step:
            self._recover_from_lost_step()
        if step.num_scheduled_tokens and self._watch.weights.is_suspect:
            self._check_weights()
        size = self._geometry.tokens_per_segment
        for request_id, count in step.num_scheduled_tokens.items():
            state = self._requests[request_id]
            if not state.is_running:
                self._start_running(state)
            if state.request.mm_features:
                self._watch.encoder_cache.is_empty = False
                state.keys.read_media()
            length = (state.request.num_computed_tokens + count) // size
            if length > state.saved and self._saves and not state.bypasses_cache:
                self._save(state, step, length)
        self._watch.weights.note_step()
        self._lookups.note_step()
        jobs, self._jobs = self._jobs, StepJobs()
        if self._holds_saves:
            jobs.saves = self._held.exchange(step, jobs.saves)
        if jobs.loads or jobs.saves:
            jobs.pickled_spec, jobs.shards = self._pickled_spec, self._shards
            jobs.generation = self._space.generation
        for request in self._next_step.begin():
            if not self._next_step.has_room():
                break
            self._look_ahead(request)
        return jobs

    def note_output(self, ended_jobs: Mapping[int, int]) -> None:
        self._timings.note_first_tokens()
        self.reserved.count_ended(ended_jobs)

    def finish(self, request: Request) -> None:
        """A lease that no load has taken over ends with its last reference, here."""
        state = self._requests.pop(request.request_id, None)
        last_key = state.keys.last_looked_up if state else b""
        self._timings.note_end(request, self._space, last_key, self._hint(request))

    def reset(self) -> None:
        """Moves to a private namespace: other engines' entries are not this one's to delete."""
        spec = replace(self._base_space.spec, weights=f"reset {secrets.token_hex(16)}")
        self._base_space = Namespace(spec)
        self._change_namespace()
        self._faults.warn(
            "the connector was reset, so this engine hits only what it stores from now on",
            "pass reset_connector=False to go on sharing, even across an update of the weights",
        )

    def close(self) -> None:
        self._cleanup.close()

    def _progress(self, request: Request) -> Progress:
        state = self._requests.get(request.request_id)
        if state is None:
            self._watch.adapters.note_use(request.lora_request)
            keys = RequestKeys(request, self._geometry, self._watch.adapters, self._media)
            daemon_id = b"%d" % next(self._daemon_ids)
            state = self._requests[request.request_id] = Progress(request, keys, daemon_id)
        return state

    def _look_ahead(self, request: Request) -> None:
        """Starts a new request's lookup before vLLM asks for it.

        The weights cannot be checked here, because they may be asleep. An adapter can lose our
        trust, and a streaming request can change, before the step.
        """
        if self._watch.weights.is_suspect or request.lora_request or request.resumable:
            self._next_step.add(request.num_tokens)
            return
        state = self._progress(request)
        if not state.is_answered and state.lookup is None:
            state.local_tokens = self._manager.get_num_cached_tokens(request)
            if question := self._question(state):
                state.lookup = self._lookups.start(question)
        self._next_step.add(request.num_tokens - state.local_tokens)

    def _question(self, state: Progress) -> Question | None:
        """None if a lookup would have nothing to do."""
        request, size = state.request, self._geometry.tokens_per_segment
        loads = self._may_load(request)
        # One token is left to compute, for its logits.
        length = min((request.num_tokens - 1) // size, self._hashed(request)) if loads else 0
        if not (length or request.lora_request or request.mm_features):
            return None
        have = min(state.local_tokens // size, length)
        local_tail = max(0, state.local_tokens - length * size)
        tokens = request.num_tokens - local_tail if loads else 0
        return Question(self._space, state.daemon_id, state.keys, length, have, tokens)

    def _may_load(self, request: Request) -> bool:
        return self._loads and not request.skip_reading_external_kv

    def _hit(self, state: Progress) -> int | None:
        if (question := self._question(state)) is None:
            if self._may_load(state.request) and not state.is_counted:
                tokens = state.request.num_tokens - state.local_tokens
                self._client.count_miss(self._space, tokens, request_id=state.daemon_id)
            state.saved, state.is_counted = 0, True
            return 0
        lookup = state.lookup
        if lookup is None or lookup.is_outdated(question.have):
            if self._lookups.are_behind():
                return None
            lookup = state.lookup = self._lookups.start(question)
        is_done = lookup.is_done or self._lookups.wait_briefly(lookup)
        if not is_done and not self._lookups.has_timed_out(lookup):
            return None
        if (answer := lookup.answer) is None:
            state.bypass_cache()
            return 0
        if question.have < lookup.have:
            return None  # The answer came just now, for a longer local hit.
        state.saved, state.lease = answer.stored, answer.lease
        length = answer.lease.length if answer.lease else 0
        return max(0, length * self._geometry.tokens_per_segment - state.local_tokens)

    def _hint(self, request: Request) -> Hint:
        name = str((request.kv_transfer_params or {}).get("kvtier_hint", "none")).upper()
        if name not in Hint.__members__:
            self._faults.warn("a request's kvtier_hint is ignored", 'use "returns_soon" or "ended"')
        return Hint.__members__.get(name, Hint.NONE)

    def _hashed(self, request: Request) -> int:
        return len(request.block_hashes) // self._geometry.hashes_per_segment

    def _check_weights(self) -> None:
        if self._watch.have_weights_changed():
            self._change_namespace()
            log.info("kvtier: the weights have changed, and are now: %s", self._space.spec.weights)

    def _change_namespace(self) -> None:
        """The requests in progress have KV, or a lease, from the old one."""
        self._space, spec = self._base_space, self._base_space.spec
        if version := self._watch.weights.version:
            self._space = Namespace(replace(spec, weights=f"{spec.weights} updated {version}"))
        self._pickled_spec = pickle.dumps(self._space.spec)
        if self._routers:
            self._routers.follow(self._space)
        self._held.discard_all()
        self._requests = {key: state for key, state in self._requests.items() if state.is_answered}
        for state in self._requests.values():
            state.bypass_cache()

    def _avoid_stale_blocks(self, state: Progress, reused_tokens: int) -> None:
        if reused_tokens and self._watch.prefix_cache.is_stale:
            state.bypass_cache()
            self._faults.warn(
                "requests that reuse vLLM's own KV go past kvtier",
                "it may be from earlier weights or a failed step; call reset_prefix_cache",
            )

    def _discard(self, saves: list[SaveJob]) -> None:
        """For saves that no rank has been told of. Their requests offer those segments again."""
        if saves:
            self.reserved.release(job.id for job in saves)
            for state in self._requests.values():
                state.saved = 0

    def _reset_prefix_cache(self, reset: Callable[[], bool]) -> bool:
        """vLLM's own reset fails while a transfer has blocks, and leaves the old KV in place."""
        self._end_saves()
        if not self.reserved or not self.reserved.are_the_only_ones_in_use():
            return reset()
        # A stalled daemon may still write into these, so they stay reserved.
        self._manager.evict_blocks(set(range(1, self._manager.block_pool.num_gpu_blocks)))
        return True

    def _end_saves(self) -> None:
        self._held.discard_all()
        if saves := self.reserved.saves():
            arguments = list(self._shards), self.reserved.next_id
            self._watch.call_ranks(end_saves_in_rank, args=arguments)
            self.reserved.release(saves)

    def _recover_from_lost_step(self) -> None:
        self._held.has_lost_step = False
        self._end_saves()
        if VLLM_KEEPS_FAILED_BLOCKS:
            self._watch.prefix_cache.is_stale = True
            for state in self._requests.values():
                self._avoid_stale_blocks(state, state.local_tokens)

    def _start_running(self, state: Progress) -> None:
        tokens = state.request.num_computed_tokens
        cache, has_media = self._watch.prefix_cache, bool(state.request.mm_features)
        is_foreign = self._has_siblings and tokens > state.local_tokens + state.loaded_tokens
        if is_foreign:
            # The connector that loaded it may not know of an update, and trusts a media id.
            cache.is_stale |= self._watch.weights.have_ever_changed
            cache.has_foreign_media |= has_media
        if is_foreign or not state.has_tried_load:
            self._avoid_stale_blocks(state, tokens)
        if has_media and cache.has_foreign_media and tokens > state.loaded_tokens:
            state.bypass_cache()
        state.is_running, state.has_tried_load = True, False
        # What a failed load left out is saved again, which fills a hole.
        state.saved = min(state.saved, tokens // self._geometry.tokens_per_segment)
        if state.bypasses_cache:
            return
        self._timings.note_start(state.request)
        if self._routers and state.saved:
            noted = self._routers.learn_hit(state.request, state.keys.first(state.saved))
            if self._keeps_tokens and self._client.max_note_bytes:
                state.saved = noted  # Saving a segment again copies nothing, and adds its note.

    def _save(self, state: Progress, step: SchedulerOutput, length: int) -> None:
        """Saves the segments that this step's forward pass completes, which reaches `length`."""
        request, size = state.request, self._geometry.tokens_per_segment
        request_id = request.request_id
        # Draft tokens and placeholders lie beyond `num_tokens`, and have no hash.
        length = min(length, self._hashed(request))
        if length <= state.saved:
            return
        self._check_weights()
        is_denied = self._space.error and self._space.error.code == Code.PERMISSION_DENIED
        keys = [] if state.bypasses_cache or is_denied else state.keys.first(length)
        positions, state.saved = range(state.saved, len(keys)), length
        if not positions:
            return
        tables = self._manager.get_blocks(request_id).blocks
        segments = plan_attention_save(self._geometry, tables, positions)
        block_state = step.kv_connector_block_state
        if block_state and (offers := block_state.boundary_state_offloads.get(request_id)):
            # With drafts, a state past the prompt is put in place only after sampling.
            in_prompt = range(
                positions.start, min(positions.stop, request.num_prompt_tokens // size)
            )
            segments += plan_snapshot_save(self._geometry, offers, in_prompt)
        if segments:
            notes = self._describe(request, keys, {position for position, _, _ in segments})
            self._jobs.saves.append(SaveJob(self.reserved.reserve(segments), keys, segments, notes))

    def _describe(
        self, request: Request, keys: list[bytes], positions: set[int]
    ) -> dict[int, bytes]:
        """Has the routers' events know these segments. Returns the notes for the daemon."""
        if not (self._routers or self._keeps_tokens):
            return {}
        notes = {at: note for at in positions if (note := self._notes.write(request, at))}
        if self._routers:
            for position, note in notes.items():
                self._routers.learn(keys[position], note)
        if not self._keeps_tokens or self._client.check_daemon(timeout=0):
            return {}
        most = self._client.max_note_bytes
        if (largest := max(map(len, notes.values()), default=0)) > most:
            self._faults.warn(
                "tokens are not kept, in spite of keep_tokens",
                f"a note has {largest} bytes and the limit is {most}; lower tokens_per_segment"
                if most
                else "start kvtierd with --keep-notes on",
            )
        return {position: note for position, note in notes.items() if len(note) <= most}
