"""An executor whose ranks live in this process, and run the checking model.

vLLM's own code allocates the cache, builds the connectors and calls them around each forward pass.
"""

import inspect
import pickle
import zlib
from concurrent.futures import Future
from types import SimpleNamespace
from unittest import mock

import checking_model
import torch
from layers import spec_of
from vllm.config import set_current_vllm_config
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.executor import Executor
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.serial_utils import run_method
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

UNTOUCHED = 0x55


def over_the_wire(value):
    return pickle.loads(pickle.dumps(value))


class Rank:
    """Also stands for vLLM's worker, in calls from the executor."""

    def __init__(self, engine, stage, tensor_rank):
        self.engine, self.place = engine, (stage, tensor_rank)
        self.config = engine.config
        share = len(engine.layers) // self.config.parallel_config.pipeline_parallel_size
        numbered = list(enumerate(engine.layers))[stage * share : (stage + 1) * share]
        self.layers = {f"model.layers.{index}.attn": layer for index, layer in numbered}
        for name in self.layers:
            layer = SimpleNamespace(get_attn_backend=lambda: CPUAttentionBackend)
            self.config.compilation_config.static_forward_context[name] = layer
        self.connector = None
        self.model = torch.nn.Linear(4, 4, bias=False).requires_grad_(False)
        self.reload_weights(engine.weights)

    def get_model(self):
        return self.model

    def reload_weights(self, name):
        self.model.weight.data.fill_(zlib.crc32(str(name).encode()) % 2**20)

    def initialize(self, cache):
        self.cache = cache
        role = KVConnectorRole.WORKER
        self.connector = KVConnectorFactory.create_connector(self.config, role, cache)
        layout = self.config.cache_config.get_resolved_kv_cache_layout()
        self.tensors = self.allocate(layout, [self.engine.kernel_block] * 32)
        arguments = {
            "vllm_config": self.config,
            "kv_cache_config": self.cache,
            "kv_caches_dict": self.registered(),
            "output_copy_stream": None,
        }
        wanted = inspect.signature(ActiveKVConnector).parameters
        with mock.patch.object(kv_transfer_state, "_KV_CONNECTOR_AGENT", self.connector):
            self.hooks = ActiveKVConnector(*(arguments[name] for name in wanted))

    def registered(self):
        return self.engine.alter_tensors(dict(self.tensors))

    def shutdown(self):
        if self.connector:
            self.connector.shutdown()

    def allocate(self, layout, kernel_blocks):
        with self.connector.get_mem_pool_context():
            tensors = allocate_kv_cache(self.cache, torch.device("cpu"), layout, kernel_blocks)
        next(iter(tensors.values())).untyped_storage().fill_(UNTOUCHED)
        return tensors

    def sleep(self, level=1):
        self.connector.unregister_kv_caches()
        if level == 2:
            self.model.weight.data.zero_()

    def wake_up(self, tags=None):
        self.connector.restore_kv_caches()

    def pages(self, name):
        return self.tensors[name].view(torch.uint8).unflatten(0, (self.cache.num_blocks, -1))

    def execute(self, step, work):
        if not work:
            return self.hooks.no_forward(step)
        for name in self.layers:
            self.pages(name)[step.new_block_ids_to_zero or []] = 0
        self.hooks.pre_forward(step)
        self.forward(work)
        output = ModelRunnerOutput(req_ids=[])
        take_results = getattr(self.hooks, "transfer_results_taker", lambda: None)()
        output.kv_connector_output = self.hooks.post_forward(step.finished_req_ids)
        if take_results:
            take_results(output)
        return output

    def forward(self, work):
        for sequence, start, end, tables in work:
            for group, table in zip(self.cache.kv_cache_groups, tables, strict=True):
                for name in group.layer_names:
                    layer = self.layers[name]
                    is_replica = getattr(spec_of(layer), "max_tp_shards", None) == 1
                    owner = f"{name} of rank {0 if is_replica else self.place[1]}"
                    checking_model.forward(
                        *(sequence, start, end, owner, layer),
                        *(self.tensors[name], table, self.cache.num_blocks),
                    )


class RanksInProcess(Executor):
    def __init__(self, engine):
        self.engine = engine
        super().__init__(engine.config)

    def _init_executor(self):
        parallel = self.parallel_config
        self.ranks = self.engine.ranks = [
            self.engine.rank_class(self.engine, stage, tensor_rank)
            for stage in range(parallel.pipeline_parallel_size)
            for tensor_rank in range(parallel.tensor_parallel_size)
        ]

    def collective_rpc(self, method, timeout=None, args=(), kwargs=None):
        """Leaves out the calls that concern only a real model."""
        ranks = [rank for rank in self.ranks if callable(method) or hasattr(rank, method)]
        return [run_method(rank, method, args, kwargs or {}) for rank in ranks]

    def check_health(self):
        pass

    def get_kv_cache_layer_configs(self):
        return [dict(rank.layers) for rank in self.ranks]

    get_kv_cache_specs = get_kv_cache_layer_configs  # Its name in vLLM 0.34.

    def get_supported_kv_cache_layouts(self):
        return [[self.engine.layout]]

    def determine_available_memory(self):
        return [1 << 30] * len(self.ranks)

    def initialize_from_config(self, caches):
        for rank, cache in zip(self.ranks, caches, strict=True):
            with set_current_vllm_config(self.vllm_config):
                rank.initialize(cache)

    def get_kv_connector_handshake_metadata(self):
        return over_the_wire([{r.place: r.connector.get_handshake_metadata()} for r in self.ranks])

    def execute_model(self, step, non_block=False):
        scheduler, work, sampled = self.engine.core.scheduler, [], []
        for request_id, count in step.num_scheduled_tokens.items():
            sequence = self.engine.sequences[request_id]
            end = scheduler.requests[request_id].num_computed_tokens
            tables = scheduler.kv_cache_manager.get_block_ids(request_id)
            work.append((sequence, end - count, end, tables))
            sequence.evaluated += count
            sampled.append([sequence.sample()] if end == len(sequence) else [])
        outputs = []
        for rank in self.ranks:
            step.kv_connector_metadata = over_the_wire(step.kv_connector_metadata)
            outputs.append(over_the_wire(rank.execute(step, work)))
        output = self.kv_output_aggregator.aggregate(outputs)
        output.req_ids, output.sampled_token_ids = list(step.num_scheduled_tokens), sampled
        self.result = Future()
        self.result.set_result(output)
        return self.result

    def sample_tokens(self, grammar_output, non_block=False):
        return self.result

    def shutdown(self):
        for rank in self.ranks:
            rank.shutdown()


class SealedRanks(RanksInProcess):
    """Passes for one of vLLM's own executors, whose models only a call can reach."""

    __module__ = "vllm.test"
