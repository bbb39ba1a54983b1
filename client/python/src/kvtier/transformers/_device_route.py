"""Moves KV through a region on the GPU, so that it never passes through a host tensor.

The daemon cannot copy into the model's own tensors: they are new for each request, torch's
allocator does not share them with another user, and a stalled daemon could write into them after
the request has given up. So it copies batches of segments to and from two areas of shareable device
memory, in turns. A batch goes between its area and a flat tensor in one copy by the driver, and
between that tensor and the layers in copies by torch. The driver takes a CPU tensor's address too,
which is how this code runs without a GPU.
"""

import itertools
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass

import torch

from kvtier import DeviceMemory
from kvtier._cuda.driver import devices
from kvtier._cuda.streams import Stream
from kvtier._deadline import Deadline
from kvtier.client import LOOKUP_SECONDS, Client
from kvtier.errors import CacheError, Code, detached
from kvtier.layout import Range
from kvtier.leases import Lease
from kvtier.load import PendingLoad
from kvtier.namespace import Namespace
from kvtier.publish import PendingPublish
from kvtier.regions import Placement, Region
from kvtier.results import GAPS, LoadResult, Outcome, PublishResult, failed_load
from kvtier.transformers._kv import GroupKv, ModelKv
from kvtier.transformers._span import Span

AREA_BYTES = 64 << 20
"""An area is larger only if one position's segments are."""
_AREAS = 2


@dataclass
class _Area:
    memory: DeviceMemory
    region: Region
    last_load: PendingLoad | None = None

    def await_free(self, deadline: Deadline) -> None:
        if self.last_load and futures.wait([self.last_load.blocks_free], deadline.left).not_done:
            raise CacheError(Code.DEADLINE_EXCEEDED, "the daemon has not ended an earlier restore")


class _Batch:
    """Consecutive positions as they lie in an area: group after group, segment after segment."""

    def __init__(self, groups: Sequence[GroupKv], positions: range, area: _Area) -> None:
        self.area = area
        self.end = positions.stop
        self.size = 0
        self.placements: list[Placement] = []
        self._blocks: list[tuple[slice, slice, GroupKv]] = []  # Bytes, segments, and whose.
        for number, group in enumerate(groups):
            start, first = self.size, max(positions.start, group.first)
            for position in range(first, self.end):
                ranges = [Range(0, self.size, group.segment_bytes)]
                self.placements.append(Placement(position, area.region, (), ranges, number))
                self.size += group.segment_bytes
            if self.size > start:
                segments = slice(first - group.first, self.end - group.first)
                self._blocks.append((slice(start, self.size), segments, group))
        self.placements.sort(key=lambda placement: placement.position)

    def pairs(self, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's share of the batch, and its place in `flat`, which mirrors the area."""
        for span, segments, group in self._blocks:
            shares = [tensor[segments] for tensor in group.tensors]
            rows = flat[span].view(len(shares[0]), -1)
            places = rows.split([share.nbytes // len(rows) for share in shares], dim=1)
            for share, place in zip(shares, places, strict=True):
                yield share, place.view(share.dtype).view(share.shape)


class DeviceRoute:
    """A Route. Raises CacheError if the GPU gives no shareable memory. Threads take turns."""

    def __init__(
        self, client: Client, timeout: float, gpu: int, position_bytes: int, model_on_gpu: bool
    ) -> None:
        self._client = client
        self._timeout = timeout
        self._gpu = gpu
        self._turn = threading.Lock()
        self._device = torch.device("cuda", gpu) if model_on_gpu else torch.device("cpu")
        self._area_bytes = max(AREA_BYTES, position_bytes)
        memories = [DeviceMemory(self._area_bytes, gpu) for _ in range(_AREAS)]
        self._areas = [
            _Area(memory, client.register([memory], timeout=LOOKUP_SECONDS)) for memory in memories
        ]

    def restore(self, lease: Lease, kv: ModelKv, length: int) -> tuple[Span, LoadResult]:
        span = kv.allocate(length)
        with self._turn:
            return span, self._restore(lease, kv.by_group(span))

    def store(
        self, space: Namespace, keys: Sequence[bytes], sources: Sequence[GroupKv]
    ) -> PublishResult:
        with self._turn:
            return self._store(space, keys, sources)

    def _restore(self, lease: Lease, targets: Sequence[GroupKv]) -> LoadResult:
        deadline, stream = Deadline(self._timeout), self._stream()
        waiting = deque(self._batches(targets))
        running: deque[tuple[_Batch, PendingLoad]] = deque()
        try:
            while True:
                while waiting and len(running) < _AREAS:
                    batch = waiting.popleft()
                    batch.area.await_free(deadline)
                    load = batch.area.last_load = self._client.load(
                        lease, batch.placements, timeout=deadline.left, stream=stream.handle
                    )
                    running.append((batch, load))
                batch, load = running.popleft()
                result = load.result()
                if result.error:
                    return result
                self._unpack(batch, stream)
                if not result.complete or not (waiting or running):
                    return result
        except CacheError as error:
            return failed_load(0, error)
        finally:
            for _, load in running:
                load.cancel()

    def _store(
        self, space: Namespace, keys: Sequence[bytes], sources: Sequence[GroupKv]
    ) -> PublishResult:
        """A batch is packed while the daemon takes the one before, but published only after it."""
        deadline, stream = Deadline(self._timeout), self._stream()
        outcomes: list[Outcome] = []
        running: PendingPublish | None = None
        try:
            for batch in [*self._batches(sources), None]:
                if batch:
                    batch.area.await_free(deadline)
                    self._pack(batch, stream)
                if running:
                    result = running.result()
                    outcomes += result.outcomes
                    if result.error or not GAPS.isdisjoint(result.outcomes):
                        return PublishResult(tuple(outcomes), result.error)
                if batch:
                    running = self._client.publish(
                        space, keys, batch.placements, timeout=deadline.left, stream=stream.handle
                    )
            return PublishResult(tuple(outcomes))
        except CacheError as error:
            return PublishResult(tuple(outcomes), detached(error))
        finally:
            if running:
                running.abandon()

    def _batches(self, groups: Sequence[GroupKv]) -> list[_Batch]:
        start = min(group.first for group in groups)
        end = groups[0].first + len(groups[0].tensors[0])
        cuts, size = [start], 0
        for position in range(start, end):
            needed = sum(group.segment_bytes for group in groups if group.first <= position)
            if size + needed > self._area_bytes:
                cuts.append(position)
                size = 0
            size += needed
        return [
            _Batch(groups, range(*ends), self._areas[number % _AREAS])
            for number, ends in enumerate(itertools.pairwise([*cuts, end]))
        ]

    def _stream(self) -> Stream:
        """torch's current one, so that the driver's copies are in order with torch's."""
        on_gpu = self._device.type == "cuda"
        handle = torch.cuda.current_stream(self._device).cuda_stream if on_gpu else 0
        return Stream(devices()[self._gpu], handle)

    def _unpack(self, batch: _Batch, stream: Stream) -> None:
        flat = torch.empty(batch.size, dtype=torch.uint8, device=self._device)
        stream.copy(flat.data_ptr(), batch.area.memory.address, batch.size)
        stream.synchronize()
        for share, place in batch.pairs(flat):
            share.copy_(place)

    def _pack(self, batch: _Batch, stream: Stream) -> None:
        flat = torch.empty(batch.size, dtype=torch.uint8, device=self._device)
        for share, place in batch.pairs(flat):
            place.copy_(share)
        stream.copy(batch.area.memory.address, flat.data_ptr(), batch.size)
        stream.synchronize()
