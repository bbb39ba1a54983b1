"""Keeps the blocks that the daemon may touch from being reused, whatever becomes of their request.

A reference in vLLM's block pool outlasts an abort, a preemption and a window's move alike.
"""

from collections import Counter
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
        self.next_id = 0

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def saves(self) -> list[int]:
        """A save ends by its deadline. A load's blocks stay for as long as a daemon is stalled."""
        return [job_id for job_id, job in self._jobs.items() if job.lease is None]

    def are_the_only_ones_in_use(self) -> bool:
        """Whether no request has a block. The pool always counts its null block as in use."""
        ours = Counter(block.block_id for job in self._jobs.values() for block in job.blocks)
        in_use = self._pool.num_gpu_blocks - self._pool.get_num_free_blocks() - 1
        return in_use == len(ours) and all(
            self._pool.blocks[block].ref_cnt == count for block, count in ours.items()
        )

    def reserve(self, segments: Iterable[SegmentBlocks], lease: Lease | None = None) -> int:
        """Returns the job's id. A load's lease ends with the job."""
        ids: list[int] = []
        for _, _, blocks in sorted(segments):
            ids += blocks
        by_id = self._pool.blocks
        job = _Job([by_id[block] for block in dict.fromkeys(ids)], self._ranks, lease)
        self._pool.touch(job.blocks)
        self._jobs[self.next_id] = job
        self.next_id += 1
        return self.next_id - 1

    def count_ended(self, ranks_by_job: Mapping[int, int]) -> None:
        """A rank's report can come after `release` has ended the job."""
        known = [job_id for job_id in ranks_by_job if job_id in self._jobs]
        for job_id in known:
            self._jobs[job_id].ranks_left -= ranks_by_job[job_id]
        self.release(job_id for job_id in known if self._jobs[job_id].ranks_left == 0)

    def release(self, job_ids: Iterable[int]) -> None:
        # Later positions go first, so that vLLM evicts a prefix from its end.
        for job_id in sorted(job_ids, reverse=True):
            job = self._jobs.pop(job_id)
            self._pool.free_blocks(reversed(job.blocks))
            if job.lease:
                job.lease.release_later()
