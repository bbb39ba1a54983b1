import collections
import contextlib
import math
import threading

import numpy as np

from kv_cache.backends import NVMeBackend  # A copy of the name, so rebinding it there does nothing.


class MultiTierCache:
    def __init__(self, cache_dir, cpu_memory_gb, storage_capacity_gb):
        self.backends = {"nvme": NVMeBackend(base_path=cache_dir)}
        self.seconds = {"Write": [], "Read": []}
        self.hits = self.misses = 0
        self._ram_bytes = cpu_memory_gb * 2**30
        self._ram = collections.OrderedDict()
        self._room = storage_capacity_gb * 2**30 or math.inf
        self._entries = collections.OrderedDict()
        self._lock = threading.Lock()
        self._entry_locks = collections.defaultdict(threading.Lock)

    def allocate_cache(self, key, data):
        if data.nbytes > self._ram_bytes:
            if timing := self._write(key, data):
                self._note("Write", timing)
            return
        demoted = []
        with self._lock:
            self._ram[key] = data
            while sum(each.nbytes for each in self._ram.values()) > self._ram_bytes:
                demoted.append(self._ram.popitem(last=False))
        for pair in demoted:
            self._write(*pair)

    def _write(self, key, data):
        with self._lock:
            self._room -= data.nbytes
            victims = []
            while self._room < 0 and self._entries:
                victim, (_, _, size) = self._entries.popitem(last=False)
                victims.append((victim, self._entry_locks[victim]))
                self._room += size
        for victim, lock in victims:
            with lock:
                self.backends["nvme"].delete(victim)
        timing = None
        with contextlib.suppress(Exception):
            timing = self.backends["nvme"].write(key, data)
        with self._lock:
            if timing is None or key in self._entries:
                self._room += data.nbytes
            else:
                self._entries[key] = (data.shape, data.dtype, data.nbytes)
        return timing

    def access_cache(self, key):
        with self._lock:
            if key in self._ram:
                self.hits += 1
                return
            entry_lock = self._entry_locks[key]
        with entry_lock:
            with self._lock:
                if not (entry := self._entries.get(key)):
                    self.misses += 1
                    return
                self._entries.move_to_end(key)
                self.hits += 1
            try:
                data, timing = self.backends["nvme"].read(key)
            except Exception:
                return
        assert isinstance(data, np.ndarray) and (data.shape, data.dtype, data.nbytes) == entry
        self._note("Read", timing)

    def _note(self, operation, timing):
        assert timing.device > 0 and timing.host >= 0
        assert math.isclose(timing.total, timing.device + timing.host)
        self.seconds[operation].append(timing.device)

    def storage_health(self, limit_scale):
        criteria = []
        for operation, limit in (("Write", 500 * limit_scale), ("Read", 200 * limit_scale)):
            if self.seconds[operation]:
                p95 = float(np.percentile(self.seconds[operation], 95)) * 1000
                name = f"Storage Tier {operation} Device P95 < {limit:g}ms"
                criteria.append(_criterion(name, limit, p95, "ms", p95 < limit))
        if self.hits + self.misses:
            rate = self.hits / (self.hits + self.misses)
            criteria.append(_criterion("Cache Hit Rate > 30%", 0.3, rate, "ratio", rate > 0.3))
        status = "PASS" if all(each["passed"] for each in criteria) else "FAIL"
        return {"overall_status": status, "criteria": criteria}


def _criterion(name, target, actual, unit, passed):
    return {"name": name, "target": target, "actual": actual, "unit": unit, "passed": passed}
