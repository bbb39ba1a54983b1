"""Mooncake Store with its memory inside the worker's process, on each of its two ways to a disk."""

import os
import socket
import time
from importlib import import_module, metadata
from pathlib import Path

from . import kernel
from .cache import CORES, Batches, Setup, TieredCache, require
from .work import MIB, Buffer, Prefix

_HOST = "127.0.0.1"
_BATCH_BYTES = 32 * MIB
_HEARTBEAT_SECONDS = 1
_LEASE_MS = 1500  # A batch must end within it, and RAM cannot be emptied before it has run out.


class _Mooncake(TieredCache):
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

    def prepare(self, prefix: Prefix) -> None:
        self._prefix = prefix
        self._keys = prefix.names()
        self._addresses = self.buffer.addresses(prefix)
        self._sizes = [prefix.segment_bytes] * len(prefix)
        self._written_before = _bytes_written()

    def publish(self) -> None:
        self._batches.run(self._prefix, self._put)

    def restore(self) -> None:
        self._batches.run(self._prefix, self._get)

    def await_writes(self) -> float:
        # The kernel's count is cheaper to poll than the master.
        expected = self._written_before + self.buffer.size
        self.wait_until("its writes ended", lambda: _bytes_written() >= expected)
        self.wait_until("its master knew of the writes", self._all_is_on_disk)
        return 0

    def empty_ram(self) -> None:
        left, segment = set(self._keys), self._store.get_hostname()

        def clear() -> bool:
            left.difference_update(self._store.batch_replica_clear(list(left), segment))
            return not left

        self.wait_until("its RAM was emptied", clear, interval=0.1)

    def discard(self) -> None:
        self._store.remove_all(force=True)

    def _put(self, batch: slice) -> None:
        codes = self._store.batch_put_from(
            self._keys[batch], self._addresses[batch], self._sizes[batch]
        )
        require(not any(codes), f"batch_put_from gave {set(codes)}")

    def _get(self, batch: slice) -> None:
        sizes = self._store.batch_get_into(
            self._keys[batch], self._addresses[batch], self._sizes[batch]
        )
        require(sizes == self._sizes[batch], f"batch_get_into gave {set(sizes)}")

    def _all_is_on_disk(self) -> bool:
        copies = self._store.batch_get_replica_desc(self._keys)
        return all(
            any(copy.is_local_disk_replica() or copy.is_disk_replica() for copy in copies[key])
            for key in self._keys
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

    def await_writes(self) -> float:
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
        return idle + super().await_writes()


class MooncakeFiles(_Mooncake):
    """Its older persistence, with a file for each object."""

    def __init__(self, setup: Setup, buffer: Buffer) -> None:
        super().__init__(setup, buffer, port=9200, offload=False)


def _bytes_written() -> int:
    return kernel.io_count([os.getpid()], "write_bytes")


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0
