"""What the scheduler's connector and the ranks' connectors tell each other. vLLM pickles it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from kvtier import LeaseToken

SegmentBlocks = tuple[int, int, list[int]]
"""A segment's position, group and block ids. A named tuple is much slower to pickle."""


@dataclass
class RankCache(KVConnectorHandshakeMetadata):  # type: ignore[misc, unused-ignore]
    """One rank's part of the namespace, which only it knows."""

    worker: str
    host: str
    layout: str
    dtypes: set[str]
    layer_count: int
    replicated: list[bool]
    gpu: str
    """Its UUID, or empty for a cache in host memory."""


@dataclass
class LoadJob:
    id: int
    request_id: str
    lease: LeaseToken
    segments: list[SegmentBlocks]
    """Empty for a load that the scheduler has given up on, which only the ranks can report."""
    scratch_block: int | None


@dataclass
class SaveJob:
    id: int
    keys: list[bytes]
    segments: list[SegmentBlocks]
    notes: dict[int, bytes]
    """By position."""


@dataclass
class StepJobs(KVConnectorMetadata):  # type: ignore[misc, unused-ignore]
    loads: list[LoadJob] = field(default_factory=list)
    saves: list[SaveJob] = field(default_factory=list)
    pickled_spec: bytes = b""
    """The NamespaceSpec, which is pickled once and not in every step. It comes with any job, as do
    its generation and the shard numbers by `RankCache.worker`."""
    generation: int | None = None
    shards: dict[str, int] = field(default_factory=dict)

    def anon_repr(self) -> str:
        """What vLLM logs when a step fails. The jobs have keys, and the notes have prompts."""
        return f"StepJobs(loads={len(self.loads)}, saves={len(self.saves)})"

    __repr__ = anon_repr


@dataclass
class EndedJobs(KVConnectorWorkerMetadata):  # type: ignore[misc, unused-ignore]
    """For each job id, how many ranks the daemon has let go of that job's blocks on."""

    ranks: Counter[int]

    def aggregate(self, other: KVConnectorWorkerMetadata) -> EndedJobs:
        assert isinstance(other, EndedJobs)
        return EndedJobs(self.ranks + other.ranks)
