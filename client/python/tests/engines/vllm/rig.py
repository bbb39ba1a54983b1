"""vLLM's real engine core, scheduler and KV-cache manager, with kvtier loaded by the factory."""

import itertools
import random
import time
from unittest import mock

from checking_model import Sequence
from layers import BLOCK, full
from msgspec import msgpack
from ranks import Rank, SealedRanks
from vllm import EngineArgs, SamplingParams
from vllm.config import KVTransferConfig
from vllm.v1.engine import core
from vllm.v1.request import Request, RequestStatus

SEGMENT = 64


def prompt(length, seed=0):
    generator = random.Random(seed)
    return [generator.randrange(1000) for _ in range(length)]


class RequestWithoutEncoder(Request):
    """The checking model reads media by itself."""

    has_encoder_inputs = False


class Engine:
    def __init__(
        self,
        model,
        settings,
        *,
        layers=None,
        layout="LBHNC",
        kernel_block=None,
        blocks=128,
        overlap=False,
        transfer=None,
        alter_config=lambda config: None,
        alter_tensors=lambda tensors: tensors,
        rank_class=Rank,
        executor=SealedRanks,
        nest=lambda connector: connector,
        **arguments,
    ):
        self.layers, self.layout, self.kernel_block = layers or [full()] * 4, layout, kernel_block
        self.alter_tensors, self.rank_class = alter_tensors, rank_class
        self.weights = settings["weights"]
        connector = {
            "kv_connector": "KvtierConnector",
            "kv_connector_module_path": "kvtier.vllm",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"tokens_per_segment": SEGMENT, **settings},
        }
        defaults = {"block_size": BLOCK, "max_model_len": 512, "max_num_batched_tokens": 192}
        self.config = EngineArgs(
            model=str(model),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_num_seqs=8,
            num_gpu_blocks_override=blocks,
            kv_transfer_config=KVTransferConfig(**nest({**connector, **(transfer or {})})),
            **{**defaults, **arguments},
        ).create_engine_config()
        self.config.scheduler_config.async_scheduling = overlap  # The CPU platform turns it off.
        if getattr(self.layers[-1], "mamba_cache_mode", None) == "align":
            self.config.cache_config.mamba_cache_mode = "align"  # vLLM 0.34 sets it by the model.
        alter_config(self.config)
        # These act on the whole process, which here has many engines, and take a second each.
        with (
            mock.patch.object(core, "freeze_gc_heap"),
            mock.patch.object(core, "enable_envs_cache"),
        ):
            self.core = core.EngineCore(self.config, lambda _: executor(self), True)
        self.scheduler = self.core.scheduler
        self.stats = []
        """The connector's statistics, as vLLM's front end would get them."""
        self.sequences = {}
        self._ids = itertools.count()

    def close(self):
        self.core.model_executor.shutdown()
        self.scheduler.shutdown()

    def update_weights(self, name):
        """Requests from now on expect KV of these weights, and fail on any other."""
        self.weights = name
        self.core.collective_rpc("reload_weights", args=(name,))

    def request(self, tokens, new_tokens=1, sampling=None, **fields):
        return RequestWithoutEncoder(
            str(next(self._ids)),
            list(tokens),
            SamplingParams(max_tokens=new_tokens, ignore_eos=True, **(sampling or {})),
            None,
            block_hasher=self.core.request_block_hasher,
            **fields,
        )

    def submit(self, tokens, new_tokens=1, **options):
        request = self.request(tokens, new_tokens, **options)
        self.sequences[request.request_id] = Sequence(request, self.weights)
        self.core.add_request(request)
        return request

    def step(self):
        outputs, has_computed = self.core.step_fn()
        for stats in filter(None, (each.scheduler_stats for each in (outputs or {}).values())):
            if stats.kv_connector_stats:
                self.stats.append(msgpack.decode(msgpack.encode(stats.kv_connector_stats)))
        if not has_computed:
            time.sleep(0.001)

    def run_until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "the engine is stuck"
            self.step()

    def drain(self):
        """Runs until the engine is idle, when every block must be free again."""
        self.run_until(lambda: not self.scheduler.has_requests() and not self.core.batch_queue)
        assert self.blocks_in_use() == 0

    def blocks_in_use(self):
        pool = self.scheduler.kv_cache_manager.block_pool
        return pool.num_gpu_blocks - pool.get_num_free_blocks() - 1

    def evaluated(self, request):
        """How many tokens the model computed for a request, which must have succeeded."""
        assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
        return self.sequences[request.request_id].evaluated

    def run(self, tokens, **options):
        """Serves one request alone, and returns how many tokens the model computed."""
        request = self.submit(tokens, **options)
        self.drain()
        return self.evaluated(request)
