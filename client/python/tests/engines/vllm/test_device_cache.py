"""A paged cache in device memory, shared by CUDA IPC, against the stand-in for the CUDA driver."""

import device
import pytest
import torch
from ranks import Rank
from rig import prompt
from support import BIN_DIR

from kvtier._arrays import host_bytes
from kvtier._cuda import driver

DRIVER_DIR = BIN_DIR.parent / "test-device"
PROMPT = prompt(300)
STREAMS = []


class OnDevice(torch.Tensor):
    """torch's CUDA runtime does not run on the stand-in, so this only describes the memory."""

    is_cuda = True


def rank_in(allocate):
    class DeviceRank(Rank):
        """Computes in a host copy, and leaves its upload queued on the stream as a GPU would."""

        def registered(self):
            storage = next(iter(self.tensors.values())).untyped_storage()
            self.host, self.size = storage.data_ptr(), storage.nbytes()
            self.address = allocate(self.size)
            flat = torch.from_numpy(host_bytes(None, self.address, self.size))
            return {
                name: flat.view(t.dtype)
                .as_strided(t.shape, t.stride(), t.storage_offset())
                .as_subclass(OnDevice)
                for name, t in self.tensors.items()
            }

        def forward(self, work):
            device.copy(self.host, self.address, self.size, STREAMS[0])
            super().forward(work)
            device.copy(self.address, self.host, self.size, STREAMS[0], wait=False)

        def shutdown(self):
            super().shutdown()
            device.copy(self.host, self.address, self.size, STREAMS[0])

    return DeviceRank


@pytest.fixture(scope="module", autouse=True)
def stand_in(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_DEVICE_DIR", str(tmp_path_factory.mktemp("device")))
        patch.delenv("CUDA_VISIBLE_DEVICES")
        patch.setattr(driver, "LIBRARY", str(DRIVER_DIR / "libcuda.so.1"))
        STREAMS.append(device.new_stream())
        patch.setattr(torch.cuda, "current_stream", lambda ordinal: STREAMS[0])
        yield


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(env={"LD_LIBRARY_PATH": str(DRIVER_DIR)})


@pytest.mark.parametrize("layout", ["LBNHC", "BLHNC", "LHBNC"])
@pytest.mark.parametrize(
    "allocate", [device.allocate, lambda size: device.map_chunks(1)], ids=["cudaMalloc", "VMM"]
)
def test_device_memory_is_saved_and_restored(start_engine, daemon, allocate, layout):
    def start():
        return start_engine(rank_class=rank_in(allocate), layout=layout)

    assert start().run(PROMPT) == 300
    assert start().run(PROMPT) == 300 - 256
    assert daemon.command("status")["devices"]


def test_memory_that_is_mapped_anew_during_sleep_is_shared_again(start_engine):
    engine = start_engine(rank_class=rank_in(lambda size: device.map_chunks(1)))
    engine.run(PROMPT)
    engine.core.sleep(reset_connector=False)
    device.map_chunks(1, address=engine.ranks[0].address)
    engine.core.wake_up()
    assert engine.run(PROMPT) == 300 - 256


def test_memory_that_cannot_be_shared_is_refused_at_start_up(start_engine):
    with pytest.raises(ValueError, match=r"cannot map vLLM's KV cache.*--enable-sleep-mode"):
        start_engine(rank_class=rank_in(lambda size: device.map_chunks(1, shareable=False)))
