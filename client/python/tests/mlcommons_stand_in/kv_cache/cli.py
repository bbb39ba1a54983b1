import argparse
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kv_cache.cache import MultiTierCache


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-users", type=int, default=4)
    parser.add_argument("--max-requests", type=int, default=120)
    parser.add_argument("--cache-dir")
    parser.add_argument("--storage-capacity-gb", type=float, default=0)
    parser.add_argument("--output", default="a name that the launcher cannot guess.json")
    # The stand-in's own flags.
    parser.add_argument("--limit-scale", type=float, default=100, help="a test's machine is busy")
    parser.add_argument("--kill-halfway", type=int, metavar="PID")
    arguments = parser.parse_args()
    cache = MultiTierCache(arguments.cache_dir, arguments.storage_capacity_gb)

    def serve(number):
        if arguments.kill_halfway and number == arguments.max_requests // 2:
            os.kill(arguments.kill_halfway, signal.SIGKILL)
        shape = (4, 2, 500 + number, 2, 64)  # Layers, K and V, tokens, heads and head size.
        data = np.random.default_rng(number).integers(0, 2**16, shape, np.uint16).view(np.float16)
        cache.allocate_cache(f"user_{number}", data)
        for back in (0, 25, 100):
            cache.access_cache(f"user_{number - back}")

    with ThreadPoolExecutor(arguments.num_users) as pool:
        served = len(list(pool.map(serve, range(arguments.max_requests))))
    results = {"requests_completed": served}
    if served:
        health = cache.storage_health(arguments.limit_scale)
        results["summary"] = {"cache_stats": {"storage_health": health}}
    Path(arguments.output).write_text(json.dumps(results))
