"""For tests that run a real model, and so do not know the bytes of its segments."""

import os

from support import eventually


def await_segments(daemon, count, tier="ram"):
    def stored():
        tiers = daemon.command("status")["tiers"]
        return next(each["segments"] for each in tiers if each["name"] == tier)

    eventually(lambda: stored() == count)


def damage_every_segment(daemon):
    """Each must be larger than 1 MiB, and the daemon stopped."""
    largest = max(daemon.ssd_dir.iterdir(), key=lambda path: path.stat().st_size)
    with largest.open("r+b") as file:
        for offset in range(1 << 19, largest.stat().st_size, 1 << 20):
            os.pwrite(file.fileno(), b"damage", offset)
