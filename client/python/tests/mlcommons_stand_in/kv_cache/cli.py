import argparse
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kv_cache.cache import MultiTierCache


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--num-users", type=int, default=4)
    parser.add_argument("--max-requests", type=int, default=120)
    parser.add_argument("--cache-dir")
    parser.add_argument("--gpu-mem-gb", type=float, default=16)
    parser.add_argument("--cpu-mem-gb", type=float, default=32)
    parser.add_argument("--storage-capacity-gb", type=float, default=0)
    parser.add_argument("--output", default="a name that the launcher cannot guess.json")
    # The stand-in's own flags.
    parser.add_argument("--limit-scale", type=float, default=100, help="a test's machine is busy")
    parser.add_argument("--kill-halfway", type=int, metavar="PID")
    arguments = parser.parse_args()
    upper_gb = arguments.gpu_mem_gb + arguments.cpu_mem_gb
    cache = MultiTierCache(arguments.cache_dir, upper_gb, arguments.storage_capacity_gb)

    def serve(number):
        if arguments.kill_halfway and number == arguments.max_requests // 2:
            os.kill(arguments.kill_halfway, signal.SIGKILL)
        shape = (4, 2, 500 + number, 2, 64)  # Layers, K and V, tokens, heads and head size.
        data = np.random.default_rng(number).integers(0, 2**16, shape, np.uint16).view(np.float16)
        cache.allocate_cache(f"user_{number}", data)
        cache.allocate_cache("system_prompt", data[:1, :, :10].copy())
        for key in ("system_prompt", *(f"user_{number - back}" for back in (0, 25, 100))):
            cache.access_cache(key)

    def outlast_the_run():
        while True:
            cache.access_cache(f"user_{served - 1}")
            time.sleep(0.001)

    with ThreadPoolExecutor(arguments.num_users) as pool:
        served = len(list(pool.map(serve, range(arguments.max_requests))))
    results = {"requests_completed": served}
    if served:
        health = cache.storage_health(arguments.limit_scale)
        results["summary"] = {"cache_stats": {"storage_health": health}}
        threading.Thread(target=outlast_the_run, daemon=True).start()
    Path(arguments.output).write_text(json.dumps(results))
