"""Describes a model's layers to each release of vLLM. 0.35 moved the policy out of the specs."""

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK = 16
_HAS_POLICIES = hasattr(specs, "KVCacheLayerConfig")
_ATTENTION = {"block_size": BLOCK, "num_kv_heads": 2, "head_size": 8, "dtype": torch.bfloat16}


def _layer(manager, older_spec, fields, spec="AttentionSpec", **policy):
    if _HAS_POLICIES:
        return getattr(managers, manager).layer_config(getattr(specs, spec)(**fields), **policy)
    return getattr(specs, older_spec)(**fields, **policy)


def full(**changes):
    return _layer("FullAttentionManager", "FullAttentionSpec", _ATTENTION | changes)


def sliding(window):
    return _layer("SlidingWindowManager", "SlidingWindowSpec", _ATTENTION, sliding_window=window)


def replayed(window):
    policy = {"sliding_window": window, "bounded_replay": True}
    return _layer("SlidingWindowManager", "SlidingWindowMLASpec", _ATTENTION, **policy)


def with_gaps(window):
    return _layer("RSWAManager", "RSWASpec", _ATTENTION, rswa_window=window)


def chunked(size):
    names = "ChunkedLocalAttentionManager", "ChunkedLocalAttentionSpec"
    return _layer(*names, _ATTENTION, attention_chunk_size=size)


def mla():
    fields = _ATTENTION | {"num_kv_heads": 1, "head_size": 32, "max_tp_shards": 1}
    return _layer("FullAttentionManager", "MLAAttentionSpec", fields, "MLAAttentionSpec")


def mamba(enable_prefix_caching=True):
    fields = {
        "block_size": BLOCK,
        "shapes": ((3, 16), (8, 16)),
        "dtypes": (torch.bfloat16, torch.float32),
        "page_size_padded": specs.AttentionSpec(**_ATTENTION).page_size_bytes,
    }
    if _HAS_POLICIES:
        policy = {"enable_prefix_caching": enable_prefix_caching}
    else:
        policy = {"mamba_cache_mode": "align" if enable_prefix_caching else "none"}
    return _layer("MambaManager", "MambaSpec", fields, "MambaSpec", **policy)


def spec_of(layer):
    return layer.spec if _HAS_POLICIES else layer


def policy_of(layer):
    return layer.manager_config.params if _HAS_POLICIES else layer
