"""One cache's turn in a round: the timed steps, and the checks that make them count."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from . import kernel
from .cache import Cache, TieredCache, require
from .work import Prefix

PUBLISH, RAM_RESTORE, PERSIST, SSD_RESTORE = STEPS = (
    "publish",
    "ram_restore",
    "ssd_persist",
    "ssd_restore",
)


@dataclass
class Sample:
    """Covers the worker and its servers."""

    seconds: float = 0
    cpu_seconds: float = 0
    disk_read_bytes: int = 0
    disk_written_bytes: int = 0


def take_turn(cache: Cache, number: int, segment_bytes: int) -> dict[str, Sample]:
    """Gives a sample for each step that the cache has, and leaves the cache empty."""
    size = cache.buffer.size
    directory = cache.setup.directory
    samples = {}

    source = Prefix.shuffled(number, segment_bytes, size)
    cache.buffer.fill(source)
    cache.prepare(source)
    kernel.sync_file_system(directory)  # Or this turn would pay for an earlier one's deletions.
    with _measure(cache) as persist:
        with _measure(cache) as samples[PUBLISH]:
            cache.publish()
        if isinstance(cache, TieredCache):
            persist.seconds -= cache.await_writes()
            kernel.sync_file_system(directory)

    ram = samples[RAM_RESTORE] = _restore(cache, Prefix.shuffled(number, segment_bytes, size))
    require(
        ram.disk_read_bytes < segment_bytes,
        f"a restore from RAM read {ram.disk_read_bytes} bytes from the disk",
    )

    if isinstance(cache, TieredCache):
        samples[PERSIST] = persist
        require(
            persist.disk_written_bytes >= size,
            f"persisting wrote only {persist.disk_written_bytes} of {size} bytes to the disk",
        )
        cache.empty_ram()
        kernel.drop_page_cache(cache.setup.ssd_dir)
        ssd = samples[SSD_RESTORE] = _restore(cache, Prefix.shuffled(number, segment_bytes, size))
        require(
            ssd.disk_read_bytes >= 0.99 * size,  # The kernel may keep a few pages that it is using.
            f"a restore from the SSD read only {ssd.disk_read_bytes} of {size} bytes from the disk",
        )
    cache.discard()
    return samples


def _restore(cache: Cache, prefix: Prefix) -> Sample:
    cache.buffer.erase()
    cache.prepare(prefix)
    with _measure(cache) as sample:
        cache.restore()
    require(cache.buffer.holds(prefix), "a restore gave wrong bytes")
    return sample


@contextmanager
def _measure(cache: Cache) -> Iterator[Sample]:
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
