"""One view of vLLM's KV cache groups. vLLM 0.35 moved a group's policy out of its layers' specs."""

import importlib
from dataclasses import dataclass
from typing import Any

from vllm.v1.core.single_type_kv_cache_manager import MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec


@dataclass(frozen=True)
class CacheGroup:
    specs: dict[str, KVCacheSpec]
    """By layer name. The scheduler of vLLM 0.34 has one layer's spec in place of all."""
    block_size: int
    manager: type
    policy: Any
    is_transferable: bool
    window_tokens: int
    """How far back a sliding window reads, or 0."""
    keeps_snapshots: bool


def groups_of(cache: KVCacheConfig) -> list[CacheGroup]:
    return [
        _from_manager(group) if hasattr(group, "manager_config") else _from_spec(group)
        for group in cache.kv_cache_groups
    ]


def _from_manager(group: Any) -> CacheGroup:
    manager, policy = group.manager_cls, group.manager_config.params
    return CacheGroup(
        group.kv_cache_specs,
        group.block_size,
        manager,
        policy,
        group.prefix_cacheable and group.enable_kv_transfer and not group.host_resident,
        group.sliding_window_reach,
        manager is MambaManager and policy.enable_prefix_caching,
    )


def _from_spec(group: Any) -> CacheGroup:
    registry = importlib.import_module("vllm.v1.kv_cache_spec_registry")  # Gone from 0.35 on.
    whole = group.kv_cache_spec
    specs = getattr(whole, "kv_cache_specs", None) or dict.fromkeys(group.layer_names, whole)
    spec = next(iter(specs.values()), whole)
    manager = registry.KVCacheSpecRegistry.get_manager_class(spec, group.role)
    slides = manager is SlidingWindowManager
    return CacheGroup(
        specs,
        spec.block_size,
        manager,
        spec,
        whole.prefix_cacheable and group.enable_kv_transfer and not group.host_resident,
        spec.sliding_window - 1 + spec.extra_retained_tokens if slides else 0,
        manager is MambaManager and spec.mamba_cache_mode == "align",
    )
