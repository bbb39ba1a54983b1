"""SGLang's real arguments, host pools, cache controller and storage threads, with CPU tensors.

The rig plays the radix tree, which asks the controller to write and to prefetch.
"""

import argparse
import json
import random
import re
import shlex
import threading
import zlib
from array import array
from types import SimpleNamespace

import torch
from sglang.srt import runtime_context
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.memory_pool import MambaPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.pool_host.common import get_allocator_type
from sglang.srt.mem_cache.pool_host.group import HostPoolGroup, PoolEntry
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.server_args import ServerArgs
from support import ROOT

PAGE = 16
TOKENS = 4096
LAYERS = 3
PRIVATE_POOL = {"allocator": "default"}


def prompt(pages, seed=0, **namespace):
    generator = random.Random(seed)
    return RadixKey(
        array("q", [generator.randrange(1000) for _ in range(pages * PAGE)]), **namespace
    )


def keys_of(tokens):
    return get_storage_hash_str(tokens, None, page_size=PAGE)


def manual_flags(model, settings, extra):
    command = re.search(
        r"sglang serve (.*?)\n```", (ROOT / "docs/using/sglang.md").read_text(), re.DOTALL
    )
    *flags, config = shlex.split(command[1].replace("\\\n", "").replace("MODEL", str(model)))
    return [*flags, json.dumps({**json.loads(config), "kvtier": settings, **extra})]


def mha(dtype=torch.bfloat16, heads=2, head_dim=16, **options):
    return MHATokenToKVPool(
        *(TOKENS, PAGE, dtype, heads, head_dim, LAYERS, "cpu", False),
        enable_alt_stream=False,
        **options,
    )


def mla():
    return MLATokenToKVPool(TOKENS, PAGE, torch.bfloat16, 32, 16, LAYERS, "cpu", False)


def mamba_host_pool():
    shape = Mamba2StateShape.create(
        tp_world_size=1,
        intermediate_size=32,
        n_groups=1,
        num_heads=2,
        head_dim=16,
        state_size=8,
        conv_kernel=4,
    )
    layers = list(range(LAYERS))
    pool = MambaPool(
        size=8,
        spec_state_size=8,
        cache_params=Mamba2CacheParams(shape=shape, layers=layers),
        mamba_layer_ids=layers,
        device="cpu",
    )
    info = pool.get_device_pool_infos()[0].buffer_info
    options = {"layout": "page_first", "allocator_type": get_allocator_type()}
    return MambaPoolHost(info, 2, 0, device_capacity=8, **options)


class Server:
    """One rank. `pools` names its pools besides the KV's."""

    def __init__(self, model, flags, settings, *, kv=mha, pools=(), extra=None, rank=(0, 0)):
        parser = argparse.ArgumentParser()
        ServerArgs.add_cli_args(parser)
        words = manual_flags(model, settings, extra or {})
        words += ["--device", "cpu", "--page-size", str(PAGE), *flags]
        runtime_context.reset_context()
        arguments = ServerArgs.from_cli_args(parser.parse_args(words))
        arguments.resolve_once()
        arguments.check_server_args()
        ranks = runtime_context.SpawnRanks(
            world_rank=runtime_context.spawn_world_rank(arguments, pp_rank=rank[0], tp_rank=rank[1])
        )
        runtime_context.publish(arguments, role="scheduler", ranks=ranks)

        device = kv()
        self.pools = {"kv": assembler.build_kv_host_pool(kv_pool=device, page_size=PAGE)}
        for name in pools:
            self.pools[name] = (
                mamba_host_pool()
                if name == "mamba"
                else assembler.build_kv_host_pool(kv_pool=mha(), page_size=PAGE)
            )
        for pool in self.pools.values():
            pool.pin_memory = False
        entries = [
            PoolEntry(PoolName(name), pool, device, lambda layer: layer, name == "kv")
            for name, pool in self.pools.items()
        ]
        memory = runtime_context.get_memory()
        config, *_ = HybridCacheController.parse_storage_backend_extra_config(
            memory.hicache_storage_backend_extra_config
        )
        self.controller = HybridCacheController(
            SimpleNamespace(get_kvcache=lambda: device),
            HostPoolGroup(entries),
            PAGE,
            torch.distributed.group.WORLD,
            threading.Event(),
            io_backend="direct",
            storage_backend=memory.hicache_storage_backend,
            model_name=str(model),
            storage_backend_extra_config=config,
        )
        self.backend = self.controller.storage_backend
        is_mla = kv is mla
        self.owners = {
            name: f"{name} {rank[0]} {0 if is_mla and name == 'kv' else rank[1]}"
            for name in self.pools
        }

    def close(self):
        self.controller.detach_storage_backend()

    def content(self, name, key):
        """A page's bytes depend on its key, its pool and its rank."""
        like = self.pools[name].get_dummy_flat_data_page()
        generator = torch.Generator().manual_seed(zlib.crc32(f"{self.owners[name]} {key}".encode()))
        size = like.numel() * like.element_size()
        return torch.randint(1, 256, (size,), generator=generator).to(torch.uint8).view(like.dtype)

    def allocate(self, name, pages):
        """In reverse order, so that no two pages in a row are adjacent."""
        size = self.pools[name].page_size
        return self.pools[name].alloc(pages * size).view(pages, size).flip(0).flatten()

    def fill(self, name, keys):
        pool, slots = self.pools[name], self.allocate(name, len(keys))
        for key, slot in zip(keys, slots[:: pool.page_size].tolist(), strict=True):
            pool.set_from_flat_data_page(slot, self.content(name, key))
        return slots

    def check(self, name, keys, slots):
        pool = self.pools[name]
        for key, slot in zip(keys, slots[:: pool.page_size].tolist(), strict=False):
            page = pool.get_data_page(slot, flat=True).view(torch.uint8)
            assert page.equal(self.content(name, key).view(torch.uint8)), f"a wrong {name} page"

    def write(self, tokens, first=0, tails=None):
        """Returns how many pages SGLang counts as written. `tails` has each other pool's count."""
        keys = keys_of(tokens)
        others = [
            PoolTransfer(PoolName(name), self.fill(name, keys[-count:]), keys=keys[-count:])
            for name, count in (tails or {}).items()
        ]
        slots = self.fill("kv", keys[first:])
        self.controller.write_storage(slots, tokens, keys[first:], keys[:first], others or None)
        return self.controller.ack_backup_queue.get(timeout=30).completed_tokens // PAGE

    def look_up(self, tokens, first=0, tails=None):
        keys = keys_of(tokens)
        others = [
            PoolTransfer(
                PoolName(name), keys=["?"] * count, hit_policy=PoolHitPolicy.TRAILING_PAGES
            )
            for name, count in (tails or {}).items()
        ]
        last = keys[first - 1] if first else None
        handle = CacheRequestHandle("request", 0)
        self.controller.prefetch(handle, tokens[first * PAGE :], last, keys[:first], others or None)
        return self.controller.prefetch_hit_queue.get(timeout=30)

    def transfer(self, operation):
        """Returns how many pages SGLang may use, having checked every byte of them."""
        keys = operation.hash_value
        if not keys:
            return 0
        operation.host_indices = self.allocate("kv", len(keys))
        for other in operation.pool_transfers or ():
            other.keys = other.keys[: len(keys)]
            other.host_indices = self.allocate(str(other.name), len(other.keys))
        self.controller.prefetch_buffer.put(operation)
        pages, hits = 0, {}
        while not (ack := self.controller.ack_prefetch_queue.get(timeout=30)).completed_req:
            pages = pages if ack.completed_tokens is None else ack.completed_tokens // PAGE
            hits.update(ack.pool_hits or {})
        self.check("kv", keys[:pages], operation.host_indices)
        for other in operation.pool_transfers or ():
            if hits.get(other.name) != len(other.keys):
                return 0
            self.check(str(other.name), keys[-len(other.keys) :], other.host_indices)
        return pages

    def prefetch(self, tokens, **options):
        return self.transfer(self.look_up(tokens, **options))
