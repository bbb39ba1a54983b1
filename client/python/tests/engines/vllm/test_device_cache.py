"""A paged cache in device memory, on every path, against the stand-in for the CUDA driver."""

import copy
import ctypes
import dataclasses
from unittest import mock

import device
import pytest
import torch
from ranks import Rank
from rig import prompt
from support import BIN_DIR
from vllm.utils import extensible_tensor, vmm_driver
from vllm.v1.worker import extensible_kv_cache as extensible
from vllm.v1.worker.utils import allocate_kv_cache

import kvtier
from kvtier._arrays import host_bytes
from kvtier._cuda import driver

DRIVER_DIR = BIN_DIR.parent / "test-device"
PROMPT = prompt(300)
COLD, HIT = 300, 300 - 256
STREAMS = []


class OnDevice(torch.Tensor):
    """torch's CUDA runtime does not run on the stand-in, so this only describes the memory."""

    is_cuda = True

    def zero_(self):
        return self


def describe(address, size, ordinal=0):
    return torch.from_numpy(host_bytes(None, address, size)).as_subclass(OnDevice)


class StandInDriver(vmm_driver.VmmDriver):
    """vLLM's own bindings for virtual memory, without the calls that the stand-in lacks."""

    _symbols = vmm_driver.CudaVmmDriver._symbols

    def _load_library(self):
        return ctypes.CDLL(driver.LIBRARY)

    def ensure_context(self, device_index):
        pass


class DeviceRank(Rank):
    """Computes in a host copy, and leaves its upload queued on the stream as a GPU would."""

    def registered(self):
        storage = next(iter(self.tensors.values())).untyped_storage()
        self.host, self.size = storage.data_ptr(), storage.nbytes()
        return self.allocate_on_device()

    def allocate_on_device(self):
        flat = describe(self.allocate_bytes(self.size), self.size)
        self.parts = [(flat.data_ptr(), self.host, self.size)]
        return {
            name: flat.view(t.dtype).as_strided(t.shape, t.stride(), t.storage_offset())
            for name, t in self.tensors.items()
        }

    def forward(self, work):
        for address, host, size in self.parts:
            device.copy(host, address, size, STREAMS[0])
        super().forward(work)
        for address, host, size in self.parts:
            device.copy(address, host, size, STREAMS[0], wait=False)

    def shutdown(self):
        super().shutdown()
        address, host, size = self.parts[0]
        device.copy(host, address, size, STREAMS[0])


class ExtensibleRank(DeviceRank):
    """vLLM's own extensible cache, through the steps of its GPU worker: it reserves more than it
    commits, grows during the warm-up, and gives the connector views of the committed blocks.
    """

    def allocate_on_device(self):
        self.config.cache_config.enable_extensible_kv_cache = True
        layout, blocks = (
            self.config.cache_config.get_resolved_kv_cache_layout(),
            self.cache.num_blocks,
        )
        is_exported = extensible.registers_kv_cache_memory(self.config)
        reserved = extensible.pad_kv_cache_segments(
            with_more_blocks(self.cache, layout), layout, device.CHUNK, registers_memory=is_exported
        )
        handle_types = extensible.kv_cache_export_handle_types(self.config)
        gpu = torch.device("cuda", 0)
        self.memory = extensible.ExtensibleKVCache(reserved, gpu, layout, handle_types)
        allocate_kv_cache(reserved, gpu, layout, allocate=self.memory.allocate)
        self.memory.commit(reserved.num_blocks // 2)
        self.memory.commit(blocks, defragment=is_exported, shrink=True)
        assert self.memory.physical_bytes < self.memory.size / 2
        segments = [
            self.memory.buffer.segment_view(i) for i in range(len(self.memory.segment_offsets))
        ]
        self.parts = [
            (each.data_ptr(), self.host + i * len(each), len(each))
            for i, each in enumerate(segments)
        ]
        reserved.num_blocks = blocks
        return self.memory.committed_views(reserved, layout)

    def sleep(self, level=1):
        super().sleep(level)
        self.memory.release_physical()

    def wake_up(self, tags=None):
        self.memory.recommit()
        super().wake_up(tags)

    def shutdown(self):
        super().shutdown()
        self.memory.free()


def with_more_blocks(cache, layout, factor=64):
    larger = copy.copy(cache)
    larger.num_blocks *= factor
    layer_factor = 1 if layout.is_block_outermost else factor
    larger.kv_cache_tensors = [
        dataclasses.replace(
            each,
            size=each.size * factor,
            offset=each.offset * layer_factor,
            layer_stride=each.layer_stride * layer_factor,
        )
        for each in cache.kv_cache_tensors
    ]
    return larger


@pytest.fixture(scope="module", autouse=True)
def stand_in(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE_DIR", str(tmp_path_factory.mktemp("device")))
        patch.delenv("CUDA_VISIBLE_DEVICES")
        patch.setattr(driver, "LIBRARY", str(DRIVER_DIR / "libcuda.so.1"))
        STREAMS.append(device.new_stream())
        patch.setattr(torch.cuda, "current_stream", lambda ordinal: STREAMS[0])
        patch.setattr(extensible_tensor, "get_vmm_driver", StandInDriver)
        patch.setattr(extensible_tensor, "uint8_tensor_from_ptr", describe)
        patch.setattr(vmm_driver, "vmm_unavailable_reason", lambda handle_types: None)
        patch.setattr(
            torch.accelerator, "synchronize", lambda _: device.download(scratch, 1, STREAMS[0])
        )
        scratch = device.allocate(1)
        with driver.devices()[0].current():
            yield


@pytest.fixture
def copy_mode():
    """This model's blocks are so small that the default would stage them."""
    return "dma"


@pytest.fixture
def daemon(start_daemon, copy_mode):
    return start_daemon("--gpu-copy", copy_mode, env={"LD_LIBRARY_PATH": str(DRIVER_DIR)})


def paths(daemon):
    return {each["path"] for each in daemon.command("status")["gpu_paths"]}


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC"])
@pytest.mark.parametrize(
    ("copy_mode", "path"), [("dma", "direct"), ("auto", "staged"), ("host", "host")]
)
def test_the_extensible_cache_is_saved_and_restored_across_a_sleep(
    start_engine, daemon, layout, path
):
    def start():
        return start_engine(rank_class=ExtensibleRank, layout=layout)

    assert start().run(PROMPT) == COLD
    engine = start()
    assert engine.run(PROMPT) == HIT
    engine.core.sleep(reset_connector=False)
    engine.core.wake_up()
    assert engine.run(PROMPT) == HIT
    assert paths(daemon) == {path}


def test_an_extensible_cache_that_cannot_be_exported_is_staged(start_engine, daemon, monkeypatch):
    monkeypatch.setattr(vmm_driver, "vmm_unavailable_reason", lambda handle_types: "no export")
    assert [start_engine(rank_class=ExtensibleRank).run(PROMPT) for _ in range(2)] == [COLD, HIT]
    assert paths(daemon) == {"staged"}


def rank_in(allocate):
    return type("Rank", (DeviceRank,), {"allocate_bytes": staticmethod(allocate)})


FIXED_CACHES = {
    "cudaMalloc": (device.allocate, "direct"),
    "the allocator of sleep mode": (lambda size: device.map_chunks(1, shareable=False), "staged"),
}


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC", "LHBNC"])
@pytest.mark.parametrize("memory", FIXED_CACHES)
def test_a_cache_of_a_fixed_size_is_saved_and_restored(start_engine, daemon, memory, layout):
    allocate, path = FIXED_CACHES[memory]
    runs = [start_engine(rank_class=rank_in(allocate), layout=layout).run(PROMPT) for _ in range(2)]
    assert runs == [COLD, HIT]
    assert paths(daemon) == {path}


def test_a_lookup_names_each_ranks_gpu(start_engine):
    engine = start_engine(rank_class=rank_in(device.allocate), tensor_parallel_size=2)
    acquire = kvtier.Client.acquire
    with mock.patch.object(kvtier.Client, "acquire", autospec=True, side_effect=acquire) as spy:
        engine.run(PROMPT)
    assert spy.call_args.kwargs["devices"] == [kvtier.gpu_uuid(0)] * 2
