"""One rank's cache tensors: where they are allocated, and the order of their bytes."""

import dataclasses
import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.config.kv_transfer import KVCacheAccess
from vllm.utils import vmm_driver
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheSpec

from kvtier import shared_tensor
from kvtier.vllm.cache_groups import groups_of

_PADDING_FIELDS = ("block_stride_alignment", "page_size_padded")


def device_access() -> KVCacheAccess:
    """Asks for a cache that the daemon can map, but only of a rank that is allocating one.

    vLLM asks twice. First it decides whether to use its extensible cache, and there any wish
    either turns that cache off or stops an engine that cannot have it. Then each rank allocates,
    with the settled configuration as the current one.
    """
    config = get_current_vllm_config_or_none()
    if config is None or not config.cache_config.enable_extensible_kv_cache:
        return KVCacheAccess.IN_PROCESS
    if vmm_driver.vmm_unavailable_reason(vmm_driver.MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR):
        return KVCacheAccess.IN_PROCESS
    return KVCacheAccess.EXPORTS_FD


class SharedAllocation(TorchFunctionMode):
    """Puts the CPU's paged cache in shared memory, where the daemon copies to and from it.

    vLLM enters it around the one `torch.zeros` that backs all layers.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros and kwargs.get("dtype") == torch.int8:
            return shared_tensor(torch.empty(*args, device="meta").shape, torch.int8)
        return func(*args, **kwargs)


class PagedCache:
    """Raises ValueError unless the tensors are exactly the planned ones, in a known form."""

    def __init__(
        self, config: VllmConfig, cache: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
    ) -> None:
        # A layer that shares another's KV is in a group, but has no memory planned for it.
        owners = {name for planned in cache.kv_cache_tensors for name in planned.layers}
        _check_names(owners, tensors)
        self.groups: list[list[torch.Tensor]] = []
        """Each layer with the block axis first, and the other axes in their order in memory."""
        self.dtypes = {str(tensors[name].dtype) for name in owners}
        self.replicated: list[bool] = []
        """For each group, whether all tensor ranks have the same bytes."""
        described = []
        for index, group in enumerate(groups_of(cache)):
            names = sorted(owners.intersection(group.specs))
            if not names:
                raise ValueError(
                    f"a pipeline stage has no layer of KV cache group {index}, which kvtier does "
                    "not support; use fewer stages or another VLLM_PP_LAYER_PARTITION"
                )
            self.groups.append([])
            self.replicated.append(all(map(_is_replicated, group.specs.values())))
            for name in names:
                blocks = _by_block(name, tensors[name], cache.num_blocks)
                order = sorted(
                    range(1, blocks.dim()), key=blocks.stride().__getitem__, reverse=True
                )
                self.groups[-1].append(blocks.permute(0, *order))
                layer = config.compilation_config.static_forward_context[name]
                described.append(
                    {
                        "layer": name,
                        "group": index,
                        "axes": [(axis, n) for axis in order if (n := blocks.shape[axis]) > 1],
                        # Backends give the bytes inside equal shapes different meanings.
                        "backend": layer.get_attn_backend().get_name(),
                        "spec": _describe(group.specs[name]),
                    }
                )
        self.layout = json.dumps([described, os.environ.get("VLLM_SSM_CONV_STATE_LAYOUT")])


def _check_names(owners: set[str], tensors: Mapping[str, torch.Tensor]) -> None:
    if missing := owners.difference(tensors):
        raise ValueError(f"vLLM registered no cache for {min(missing)}; run without kvtier")
    addresses = {tensors[name].data_ptr() for name in owners}
    for name, tensor in tensors.items():
        if tensor.data_ptr() not in addresses:
            raise ValueError(f"the cache of {name} is in no KV cache group; run without kvtier")


def _by_block(name: str, tensor: torch.Tensor, block_count: int) -> torch.Tensor:
    """One of the scheduler's blocks can span several of the kernel's."""
    if tensor.dim() != 4 or tensor.shape[0] % block_count:
        raise ValueError(
            f"the cache of {name} has the shape {tuple(tensor.shape)}, but kvtier knows only "
            f"[blocks, heads, tokens, content] with {block_count} blocks; see docs/using/vllm.md "
            "for the vLLM versions that it supports"
        )
    return torch.unflatten(tensor, 0, (block_count, -1))


def _is_replicated(spec: KVCacheSpec) -> bool:
    """Attention and recurrent specs each have one of the two fields."""
    return getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False)


def _describe(spec: KVCacheSpec) -> dict[str, str]:
    names = [field.name for field in dataclasses.fields(spec) if field.name not in _PADDING_FIELDS]
    return {"kind": type(spec).__name__, **{name: str(getattr(spec, name)) for name in names}}
