"""Mooncake Store with its memory inside the worker's process, on each of its two ways to a disk."""

import os
import socket
import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module, metadata
from pathlib import Path
from typing import NamedTuple

from . import kernel
from .cache import CORES, Batches, Setup, TieredCache, require
from .work import MIB, Buffer, Prefix

_HOST = "127.0.0.1"
_BATCH_BYTES = 32 * MIB
_HEARTBEAT_SECONDS = 1
_LEASE_MS = 1500  # A batch must end within it, and RAM cannot be emptied before it has run out.


class _Request(NamedTuple):
    prefix: Prefix
    keys: list[str]
    addresses: list[list[int]]
    sizes: list[list[int]]


class _Mooncake(TieredCache[_Request]):
    def __init__(self, setup: Setup, buffer: Buffer, port: int, offload: bool) -> None:
        super().__init__(setup, buffer)
        # Offload's own threads keep the cores busy. Without it, ours wait for the disk.
        threads = CORES if offload else 2 * CORES
        staging_bytes = (2 * threads + 1) * _BATCH_BYTES  # Reads from the disk pass through it.
        os.environ.update(
            MC_STORE_MEMCPY="1",
            MC_TCP_BIND_ADDRESS=_HOST,
            MOONCAKE_OFFLOAD_LOCAL_BUFFER_SIZE_BYTES=str(staging_bytes),
            MC_STORE_CLIENT_METRIC="0",
            MC_LOG_LEVEL="ERROR",
            GLOG_minloglevel="2",
        )
        module = import_module("mooncake.store")
        self.start_server(
            Path(str(module.__file__)).with_name("mooncake_master"),
            f"--rpc_address={_HOST}",
            f"--rpc_port={port}",
            f"--metrics_host={_HOST}",
            f"--metrics_port={port + 1}",
            "--enable_metric_reporting=false",
            "--enable_offload=true" if offload else f"--root_fs_dir={setup.ssd_dir}",
            f"--quota_bytes={setup.ssd_bytes}",
            f"--default_kv_lease_ttl={_LEASE_MS}",
            "--client_ttl=86400",  # It is frozen between its turns.
        )
        self.wait_until("its master listened", lambda: _listens(port), interval=0.05)
        self._store = module.MooncakeDistributedStore()
        status = self._store.setup(
            local_hostname=_HOST,
            metadata_server="P2PHANDSHAKE",
            global_segment_size=setup.ram_bytes,
            local_buffer_size=_BATCH_BYTES if offload else staging_bytes,
            protocol="tcp",
            rdma_devices="",
            master_server_addr=f"{_HOST}:{port}",
            enable_ssd_offload=offload,
            ssd_offload_path=str(setup.ssd_dir),
        )
        require(status == 0, f"setup gave {status}")
        status = self._store.register_buffer(buffer.address, buffer.size)
        require(status == 0, f"register_buffer gave {status}")
        self._batches = Batches(threads, _BATCH_BYTES)

    def version(self) -> str:
        return metadata.version("mooncake-transfer-engine-non-cuda")

    def prepare(self, prefix: Prefix, worker: int) -> _Request:
        self._written_before = _bytes_written()
        sizes = [[prefix.shape.piece_bytes] * prefix.shape.pieces] * len(prefix)
        return _Request(prefix, prefix.names(), self.buffer.addresses(prefix).tolist(), sizes)

    def publish(self, request: _Request) -> None:
        self._batches.run(request.prefix, self.workers, partial(self._put, request))

    def restore(self, request: _Request) -> None:
        self._batches.run(request.prefix, self.workers, partial(self._get, request))

    def await_writes(self, published: Sequence[_Request]) -> float:
        # The kernel's count is cheaper to poll than the master.
        expected = self._written_before + self.buffer.size
        self.wait_until("its writes ended", lambda: _bytes_written() >= expected)
        keys = [key for request in published for key in request.keys]
        self.wait_until("its master knew of the writes", lambda: self._are_on_disk(keys))
        return 0

    def empty_ram(self, request: _Request) -> None:
        left, segment = set(request.keys), self._store.get_hostname()

        def clear() -> bool:
            left.difference_update(self._store.batch_replica_clear(list(left), segment))
            return not left

        self.wait_until("its RAM was emptied", clear, interval=0.1)

    def discard(self, request: _Request) -> None:
        self._store.remove_all(force=True)

    def _put(self, request: _Request, batch: slice) -> None:
        _, keys, addresses, sizes = request
        codes = self._store.batch_put_from_multi_buffers(
            keys[batch], addresses[batch], sizes[batch]
        )
        require(not any(codes), f"batch_put_from_multi_buffers gave {set(codes)}")

    def _get(self, request: _Request, batch: slice) -> None:
        prefix, keys, addresses, sizes = request
        got = set(
            self._store.batch_get_into_multi_buffers(keys[batch], addresses[batch], sizes[batch])
        )
        require(got == {prefix.shape.segment_bytes}, f"batch_get_into_multi_buffers gave {got}")

    def _are_on_disk(self, keys: list[str]) -> bool:
        copies = self._store.batch_get_replica_desc(keys)
        return all(
            any(copy.is_local_disk_replica() or copy.is_disk_replica() for copy in copies[key])
            for key in keys
        )


class MooncakeOffload(_Mooncake):
    """Its SSD offload, which packs objects into bucket files."""

    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        os.environ.update(
            MOONCAKE_OFFLOAD_STORAGE_BACKEND_DESCRIPTOR="bucket_storage_backend",
            MOONCAKE_OFFLOAD_USE_URING="true",
            MOONCAKE_OFFLOAD_HEARTBEAT_INTERVAL_SECONDS=str(_HEARTBEAT_SECONDS),
            MOONCAKE_OFFLOAD_TOTAL_SIZE_LIMIT_BYTES=str(setup.ssd_bytes),
            # A bucket is written only once it is full, so its size must divide the prefix.
            MOONCAKE_OFFLOAD_BUCKET_SIZE_LIMIT_BYTES=str(_BATCH_BYTES),
        )
        super().__init__(setup, buffer, port=9100, offload=True)

    def await_writes(self, published: Sequence[_Request]) -> float:
        # Offloading begins at a heartbeat, and pauses until the next if one fell into the publish.
        idle, last_count, last_change = 0.0, self._written_before, time.perf_counter()

        def all_is_written() -> bool:
            nonlocal idle, last_count, last_change
            count, now = _bytes_written(), time.perf_counter()
            if count > last_count + MIB // 2:  # More than its log.
                if last_count == self._written_before:
                    idle += now - last_change
                elif now - last_change > _HEARTBEAT_SECONDS:
                    idle += _HEARTBEAT_SECONDS
                last_count, last_change = count, now
            return count >= self._written_before + self.buffer.size

        self.wait_until("its writes ended", all_is_written)
        return idle + super().await_writes(published)


class MooncakeFiles(_Mooncake):
    """Its older persistence, with a file for each object."""

    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer, port=9200, offload=False)


def _bytes_written() -> int:
    return kernel.io_count([os.getpid()], "write_bytes")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
