"""Keeps the blocks that the daemon may touch from being reused, whatever becomes of their request.

A reference in vLLM's block pool outlasts an abort, a preemption and a window's move alike.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from kvtier import Lease
from kvtier.vllm.messages import SegmentBlocks


@dataclass
class _Job:
    blocks: list[KVCacheBlock]
    ranks_left: int
    lease: Lease | None


class ReservedBlocks:
    def __init__(self, pool: BlockPool, ranks: int) -> None:
        self._pool = pool
        self._ranks = ranks
        self._jobs: dict[int, _Job] = {}
        self._ids = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def has_saves(self) -> bool:
        """A save ends by its deadline. A load's blocks stay for as long as a daemon is stalled."""
        return any(job.lease is None for job in self._jobs.values())

    def reserve(self, segments: Iterable[SegmentBlocks], lease: Lease | None = None) -> int:
        """Returns the job's id. A load's lease ends with the job."""
        ordered = sorted(segments, key=lambda segment: segment.position)
        ids = dict.fromkeys(block for segment in ordered for block in segment.blocks)
        job = _Job([self._pool.blocks[block] for block in ids], self._ranks, lease)
        self._pool.touch(job.blocks)
        self._jobs[job_id := next(self._ids)] = job
        return job_id

    def count_ended(self, ranks_by_job: Mapping[int, int]) -> None:
        # Later positions go first, so that vLLM evicts a prefix from its end.
        for job_id in sorted(ranks_by_job, reverse=True):
            job = self._jobs[job_id]
            job.ranks_left -= ranks_by_job[job_id]
            if job.ranks_left == 0:
                del self._jobs[job_id]
                self._pool.free_blocks(reversed(job.blocks))
                if job.lease:
                    job.lease.release_later()
