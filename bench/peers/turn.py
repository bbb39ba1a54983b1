"""One cache's turn in a round: the timed steps, and the checks that make them count."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import kernel
from .cache import Cache, Request, TieredCache, require
from .work import CROWDS, SMALL, Prefix, Shape

PUBLISH, RAM_RESTORE, PERSIST, SSD_RESTORE, CROWD_RESTORE = STEPS = (
    "publish",
    "ram_restore",
    "ssd_persist",
    "ssd_restore",
    "crowd_restore",
)


class Cell(NamedTuple):
    step: str
    shape: Shape
    workers: int = 1


@dataclass
class Sample:
    """Covers the worker and its servers."""

    seconds: float = 0
    cpu_seconds: float = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0


def use_shape(cache: Cache[Any], shape: Shape) -> None:
    cache.use_shape(shape)


def take_turn(cache: Cache[Any], shape: Shape, number: int) -> dict[Cell, Sample]:
    """Gives a sample for each step that the cache has, and leaves the cache empty."""
    size = cache.buffer.size
    samples = {}
    (request,), samples[PUBLISH], persist = _publish(cache, cache.buffer.place(shape, [number]))
    samples[RAM_RESTORE] = _restore_from_ram(cache, shape, [number])

    if isinstance(cache, TieredCache):
        samples[PERSIST] = persist
        require(
            persist.disk_written_bytes >= size,
            f"persisting wrote only {persist.disk_written_bytes} of {size} bytes to the disk",
        )
        cache.empty_ram(request)
        kernel.drop_page_cache(cache.setup.ssd_dir)
        ssd = samples[SSD_RESTORE] = _restore(cache, shape, [number])
        require(
            ssd.disk_read_bytes >= 0.99 * size,  # The kernel may keep a few pages that it is using.
            f"a restore from the SSD read only {ssd.disk_read_bytes} of {size} bytes from the disk",
        )
    cache.discard(request)
    return {Cell(step, shape): sample for step, sample in samples.items()}


def publish_prompts(cache: Cache[Any], numbers: Sequence[int]) -> None:
    """For `take_crowd_turn`. The prompts stay in the cache."""
    cache.use_shape(SMALL)
    _publish(cache, cache.buffer.place(SMALL, numbers))


def take_crowd_turn(cache: Cache[Any], numbers: Sequence[int]) -> dict[Cell, Sample]:
    samples = {}
    for workers in CROWDS:
        cache.use_workers(workers)
        samples[Cell(CROWD_RESTORE, SMALL, workers)] = _restore_from_ram(cache, SMALL, numbers)
    return samples


def _publish(
    cache: Cache[Request], prefixes: Sequence[Prefix]
) -> tuple[list[Request], Sample, Sample]:
    """The first sample ends with the publishes, and the second when they are on the disk."""
    directory = cache.setup.directory
    cache.buffer.fill(prefixes)
    requests = [cache.prepare(prefix, worker=0) for prefix in prefixes]
    kernel.sync_file_system(directory)  # Or this turn would pay for an earlier one's deletions.
    with _measure(cache) as persist:
        with _measure(cache) as publish:
            for request in requests:
                cache.publish(request)
        if isinstance(cache, TieredCache):
            persist.seconds -= cache.await_writes(requests)
            kernel.sync_file_system(directory)
    return requests, publish, persist


def _restore_from_ram(cache: Cache[Any], shape: Shape, numbers: Sequence[int]) -> Sample:
    sample = _restore(cache, shape, numbers)
    require(
        sample.disk_read_bytes < shape.segment_bytes,
        f"a restore from RAM read {sample.disk_read_bytes} bytes from the disk",
    )
    return sample


def _restore(cache: Cache[Any], shape: Shape, numbers: Sequence[int]) -> Sample:
    prefixes = cache.buffer.place(shape, numbers)
    cache.buffer.erase()
    queues = [
        [cache.prepare(prefix, worker) for prefix in prefixes[worker :: cache.workers]]
        for worker in range(cache.workers)
    ]
    with _measure(cache) as sample:
        cache.restore_all(queues)
    require(cache.buffer.holds(prefixes), "a restore gave wrong bytes")
    return sample


@contextmanager
def _measure(cache: Cache[Any]) -> Iterator[Sample]:
    pids = [os.getpid(), *cache.server_pids()]
    sample = Sample()

    def add_counters(sign: int) -> None:
        sample.disk_read_bytes += sign * kernel.io_count(pids, "read_bytes")
        sample.disk_written_bytes += sign * kernel.io_count(pids, "write_bytes")
        sample.cpu_seconds += sign * kernel.cpu_seconds(pids)

    add_counters(-1)
    started = time.perf_counter()
    yield sample
    sample.seconds += time.perf_counter() - started
    add_counters(1)
