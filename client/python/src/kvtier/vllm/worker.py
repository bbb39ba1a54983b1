"""The connector's half in each rank: it starts the scheduler's jobs and reports their ends.

During a step, nothing here waits for the daemon.
"""

import pickle
import secrets
import socket
import time
import weakref
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import Future, wait
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults

from kvtier import (
    Client,
    HitRule,
    Namespace,
    PendingLoad,
    PendingPublish,
    Placement,
    Region,
)
from kvtier._engines.faults import FaultLog
from kvtier.vllm.geometry import Geometry
from kvtier.vllm.messages import EndedJobs, LoadJob, RankCache, SegmentBlocks, StepJobs
from kvtier.vllm.paged_cache import PagedCache
from kvtier.vllm.startup import VllmSettings, log
from kvtier.vllm.stats import Recorder

_CLOSING_SECONDS = 2

_sides: "weakref.WeakValueDictionary[str, WorkerSide]" = weakref.WeakValueDictionary()


def end_saves_in_rank(_worker: object, names: Iterable[str], next_job_id: int) -> None:
    """For the scheduler to call in each rank, between steps. `names` are `RankCache.worker`."""
    for name in names:
        if side := _sides.get(name):
            side.end_saves(next_job_id)


class WorkerSide:
    def __init__(
        self, settings: VllmSettings, cache: PagedCache, geometry: Geometry, stats: Recorder
    ) -> None:
        # vLLM takes invalid blocks for one group only, and a window would lack what precedes them.
        rules = [each.group.rule for each in geometry.groups]
        self._resumes_anywhere = rules == [HitRule.EVERY_SEGMENT]
        self._timeout = settings.transfer_timeout
        self._cache = cache
        self._client = Client(settings.runtime_dir)
        self._faults = FaultLog(log)
        self._stats = stats
        self._space: Namespace | None = None
        self._pickled_spec = b""
        self._regions: list[Region] = []
        self._loads: list[tuple[LoadJob, PendingLoad]] = []
        self._saves: dict[int, PendingPublish] = {}
        self._began: dict[int, float] = {}
        """By the id of each of those jobs."""
        self._blocks_in_use: dict[int, Future[Any]] = {}
        self._invalid_blocks: set[int] = set()
        self._first_wanted_save = 0
        self.register()
        self.handshake = RankCache(
            worker=secrets.token_hex(8),
            host=socket.gethostname(),
            layout=cache.layout,
            dtypes=cache.dtypes,
            layer_count=sum(map(len, cache.groups)),
            replicated=cache.replicated,
            gpu=self._regions[0].gpu or "",
        )
        _sides[self.handshake.worker] = self

    def register(self) -> None:
        self._regions = self._regions or [
            self._client.register_paged(layers) for layers in self._cache.groups
        ]

    def unregister(self, timeout: float | None = None) -> None:
        regions, self._regions = self._regions, []
        for region in regions:
            if error := region.unregister(timeout or self._timeout):
                log.warning("kvtier: the daemon may keep the KV cache allocated: %s", error)

    def start_loads(self, jobs: StepJobs) -> None:
        for job in jobs.loads:
            load = self._client.load(
                self._client.join(job.lease),
                self._placements(job.segments),
                shard=jobs.shards[self.handshake.worker],
                timeout=self._timeout,
            )
            self._loads.append((job, load))
            self._began[job.id] = time.monotonic()

    def start_saves(self, jobs: StepJobs) -> None:
        """On a GPU, the daemon reads once the current stream has done the work queued so far."""
        if not jobs.saves:
            return
        if self._space is None or self._pickled_spec != jobs.pickled_spec:
            self._pickled_spec = jobs.pickled_spec
            self._space = Namespace(pickle.loads(jobs.pickled_spec))
            # A rank's first save may come after an invalidate that outdates this engine.
            self._space.generation = jobs.generation
        shard, spec = jobs.shards[self.handshake.worker], self._space.spec
        saves_replicas = shard % spec.tensor_parallel == 0
        is_own = [saves_replicas or not group.replicated for group in spec.groups]
        for job in jobs.saves:
            if job.id < self._first_wanted_save:
                continue
            own = ((at, group, blocks) for at, group, blocks in job.segments if is_own[group])
            self._saves[job.id] = self._client.publish(
                self._space,
                job.keys,
                self._placements(own),
                shard=shard,
                timeout=self._timeout,
                notes=job.notes,
            )
            self._began[job.id] = time.monotonic()

    def take_results(self) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for job, load in [each for each in self._loads if each[1].done()]:
            self._loads.remove((job, load))
            self._blocks_in_use[job.id] = load.blocks_free
            results.finished_recving.add(job.request_id)
            result = load.result()
            self._stats.add("seconds", "load", time.monotonic() - self._began.pop(job.id))
            if result.complete and job.segments:
                self._stats.add("loads", "complete")
                continue
            reason = "no spare block" if result.complete else result.shortfall.name.lower()
            self._stats.add("loads", "error" if result.error else reason.replace(" ", "_"))
            self._faults.note("load", result.error or reason)
            # vLLM recomputes invalid blocks in place. For a failed request it takes new blocks,
            # which a stalled daemon cannot write into.
            if job.segments and load.blocks_free.done() and self._resumes_anywhere:
                self._invalid_blocks |= _blocks_from(job, result.valid_length)
            else:
                results.failed_recving.add(job.request_id)
        return results

    def take_invalid_blocks(self) -> set[int]:
        blocks, self._invalid_blocks = self._invalid_blocks, set()
        return blocks

    def take_ended_jobs(self) -> EndedJobs | None:
        ended = [job_id for job_id, free in self._blocks_in_use.items() if free.done()]
        for job_id in ended:
            del self._blocks_in_use[job_id]
        for job_id in [job_id for job_id, save in self._saves.items() if save.done()]:
            ended.append(job_id)
            result = self._saves.pop(job_id).result()
            self._stats.add("seconds", "save", time.monotonic() - self._began.pop(job_id))
            for outcome, count in Counter(result.outcomes).items():
                self._stats.add("saved_segments", outcome.name, count)
            if result.error:
                self._faults.note("save", result.error)
        return EndedJobs(Counter(ended)) if ended else None

    def end_saves(self, next_job_id: int = 0) -> None:
        """Afterwards no save before that id reads its blocks or is reported, even a late one."""
        self._first_wanted_save = next_job_id
        wait(self._saves.values(), _CLOSING_SECONDS)
        while self._saves:
            job_id, save = self._saves.popitem()
            save.abandon()
            del self._began[job_id]

    def close(self) -> None:
        """Lets the last saves finish, so that a short-lived engine still leaves its KV behind."""
        self.end_saves()
        self.unregister(_CLOSING_SECONDS)
        self._client.close()

    def _placements(self, segments: Iterable[SegmentBlocks]) -> list[Placement]:
        return [
            Placement(position, self._regions[group], blocks, group=group)
            for position, group, blocks in segments
        ]


def _blocks_from(job: LoadJob, position: int) -> set[int]:
    blocks = (block for at, _, ids in job.segments if at >= position for block in ids)
    return {block for block in blocks if block != job.scratch_block}
