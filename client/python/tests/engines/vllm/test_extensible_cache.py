"""vLLM sizes its KV cache with kvtier as it does without. All decisions are vLLM's own code's."""

from types import SimpleNamespace
from unittest import mock

import pytest
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.platforms import current_platform
from vllm.utils import vmm_driver
from vllm.v1.executor import Executor
from vllm.v1.worker.extensible_kv_cache import kv_cache_export_handle_types
from vllm.v1.worker.worker_base import WorkerWrapperBase

FD = vmm_driver.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
KVTIER = {
    "kv_connector": "KvtierConnector",
    "kv_connector_module_path": "kvtier.vllm",
    "kv_role": "kv_both",
}
NESTED = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"connectors": [KVTIER]},
}


def settle(model_dir, connector, section="cache_config", **changes):
    """The configuration that vLLM arrives at on an NVIDIA GPU."""
    transfer = connector and KVTransferConfig(**connector)
    arguments = EngineArgs(str(model_dir), skip_tokenizer_init=True, kv_transfer_config=transfer)
    config = arguments.create_engine_config()
    vars(config.cache_config).update(
        enable_extensible_kv_cache=None, _extensible_kv_cache_resolved=False
    )
    vars(getattr(config, section)).update(changes)
    with mock.patch.object(current_platform, "is_cuda_alike", return_value=True):
        config._resolve_extensible_kv_cache()
    return config


def handle_types_in_rank(config, call):
    """What the rank asks of the driver during that call from the executor."""
    seen = []
    rank = WorkerWrapperBase()
    rank.vllm_config = config
    rank.worker = SimpleNamespace(
        **{call: lambda _: seen.append(kv_cache_export_handle_types(config))}
    )
    getattr(rank, call)([None])
    return seen[0]


SET_UPS = {
    "defaults": ({}, True),
    "asked for": ({"enable_extensible_kv_cache": True}, True),
    "sleep mode": ({"section": "model_config", "enable_sleep_mode": True}, True),
    "turned off": ({"enable_extensible_kv_cache": False}, False),
    "a size in bytes": ({"kv_cache_memory_bytes": 1 << 30}, False),
    "a count of blocks": ({"num_gpu_blocks_override": 100}, False),
    "elastic experts": ({"section": "parallel_config", "enable_elastic_ep": True}, False),
}


@pytest.mark.parametrize("set_up", SET_UPS)
def test_the_cache_is_extensible_exactly_when_it_would_be_without_kvtier(
    model_dir, set_up, monkeypatch
):
    monkeypatch.setattr(vmm_driver, "vmm_unavailable_reason", lambda handle_types: None)
    changes, is_extensible = SET_UPS[set_up]
    for connector in (None, KVTIER, NESTED):
        config = settle(model_dir, connector, **changes)
        assert config.cache_config.enable_extensible_kv_cache is is_extensible
        for call in ("initialize_from_config", "extend_kv_cache"):
            assert handle_types_in_rank(config, call) == (FD if connector and is_extensible else 0)


def test_a_gpu_that_exports_no_descriptors_keeps_the_extensible_cache(model_dir, monkeypatch):
    monkeypatch.setattr(vmm_driver, "vmm_unavailable_reason", lambda types: types and "no export")
    config = settle(model_dir, KVTIER)
    assert config.cache_config.enable_extensible_kv_cache
    for call in ("extensible_kv_cache_unsupported_reason", "initialize_from_config"):
        assert handle_types_in_rank(config, call) == 0


def test_an_engine_still_starts_where_vllm_finds_it_cannot_extend(model_dir):
    executor = mock.Mock(vllm_config=settle(model_dir, KVTIER))
    Executor.disable_extensible_kv_cache(executor, "the driver has no virtual memory management")
    assert not executor.vllm_config.cache_config.enable_extensible_kv_cache
