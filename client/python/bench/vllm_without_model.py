"""vLLM's real engine core and scheduler, over an executor whose forward pass is a sleep."""

import json
import pickle
import time
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch
from vllm import EngineArgs
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput

from kvtier.vllm.messages import EndedJobs, RankCache, StepJobs

BLOCK = 16
_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "max_position_embeddings": 1 << 20,
    "dtype": "bfloat16",
}


class IdleConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """Shows what vLLM spends on any connector."""

    def get_num_new_matched_tokens(self, request: object, tokens: int) -> tuple[int, bool]:
        return 0, False

    def update_state_after_alloc(self, request: object, blocks: object, tokens: int) -> None:
        pass

    def build_connector_meta(self, step: object) -> Any:
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request: object, blocks: object) -> tuple[bool, None]:
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = None


class SleepingExecutor(Executor):  # type: ignore[misc]
    """Stands for ranks in other processes. They store nothing, and say that each save has ended."""

    __module__ = "vllm.bench"  # kvtier checks the weights of any other executor in every step.

    forward_seconds = 0.0
    ranks_seconds = 0.0
    """How much of the latest step was the ranks' work, and not the scheduler's."""

    def _init_executor(self) -> None:
        pass

    def check_health(self) -> None:
        pass

    def collective_rpc(self, method: object, *_: object, **__: object) -> list[bytes]:
        return [b""] if callable(method) else []  # The only function is the weights' checksum.

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=8, dtype=torch.bfloat16)
        return [{"model.layers.0.attn": FullAttentionManager.layer_config(spec)}]

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBHNC"]]

    def determine_available_memory(self) -> list[int]:
        return [1 << 40]

    def get_kv_connector_handshake_metadata(self) -> list[dict[tuple[int, int], RankCache]]:
        return [{(0, 0): RankCache("rank", "host", "LBHNC", {"bfloat16"}, 1, [False], "")}]

    def execute_model(self, step: Any, non_block: bool = False) -> Future[Any]:
        jobs = step.kv_connector_metadata
        pickle.dumps(jobs)
        started = time.perf_counter()
        ids = list(step.num_scheduled_tokens)
        output = ModelRunnerOutput(req_ids=ids, sampled_token_ids=[[1] for _ in ids])
        if jobs is not None:
            ended = Counter(job.id for job in jobs.saves) if isinstance(jobs, StepJobs) else None
            report = EndedJobs(ended) if ended else None
            output.kv_connector_output = KVConnectorOutput(kv_connector_worker_meta=report)
        result: Future[Any] = Future()
        result.set_result(output)
        if ids and self.forward_seconds:
            time.sleep(self.forward_seconds)
        self.ranks_seconds = time.perf_counter() - started
        return result


def start_engine(directory: Path, connector: dict[str, Any] | None, **arguments: Any) -> Any:
    """`connector` has the fields of --kv-transfer-config, and `arguments` are vLLM's own."""
    (directory / "config.json").write_text(json.dumps(_MODEL))
    usual = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
    config = EngineArgs(
        model=str(directory),
        skip_tokenizer_init=True,
        enforce_eager=True,
        block_size=BLOCK,
        kv_transfer_config=connector and KVTransferConfig(**usual, **connector),
        **arguments,
    ).create_engine_config()
    return EngineCore(config, SleepingExecutor, True)
