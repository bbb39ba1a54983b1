"""Puts the stand-in for the CUDA driver under this process and under its daemons."""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest
from device_rig import MODES
from support import BIN_DIR

from kvtier import GpuPath
from kvtier import _gpu_staging as gpu_staging
from kvtier._cuda import driver

DRIVER_DIR = BIN_DIR.parent / "test-device"


@pytest.fixture(scope="module", autouse=True)
def device_dir():
    """By path, because importing torch may already have loaded a real driver under its name."""
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE_DIR", directory)
        patch.setattr(driver, "LIBRARY", str(DRIVER_DIR / "libcuda.so.1"))
        yield Path(directory)


@pytest.fixture
def switched(device_dir):
    """Turns one of the stand-in's switches on within a block, by default for this process."""

    @contextlib.contextmanager
    def switch(name, pid=None):
        file = device_dir / f"{name}-{pid or os.getpid()}"
        file.touch()
        try:
            yield
        finally:
            file.unlink()

    return switch


@pytest.fixture
def start(start_daemon):
    def with_driver(*flags, env=None, **options):
        return start_daemon(
            *flags, env={"LD_LIBRARY_PATH": str(DRIVER_DIR), **(env or {})}, **options
        )

    return with_driver


@pytest.fixture(params=list(GpuPath))
def path(request):
    return request.param


@pytest.fixture
def daemon(start, path):
    return start("--gpu-copy", MODES[path], "--ssd", "64MiB")


@pytest.fixture
def small_batches(monkeypatch):
    """Two of `Cache`'s segments, so that a transfer has more batches than areas."""
    monkeypatch.setattr(gpu_staging, "BATCH_BYTES", 2 * 3 * 4096)
