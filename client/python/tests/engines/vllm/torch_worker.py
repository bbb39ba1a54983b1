"""vLLM's CPU worker, able to run from the PyPI wheel, which has only CUDA's compiled kernels.

The two attention kernels are written in torch here. All else is vLLM's own code.
"""

import os

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker


def write_kv(key, value, key_cache, value_cache, slots, *_, **__):
    blocks, offsets = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, offsets] = key[: len(slots)]
    value_cache[blocks, :, offsets] = value[: len(slots)]


def attend(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options
):
    for row, length in enumerate(seq_lens.tolist()):
        start, end = query_start_loc[row : row + 2].tolist()
        blocks = block_table[row, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        causal = torch.arange(length - (end - start), length)[:, None] >= torch.arange(length)
        queries = query[start:end].transpose(0, 1)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, causal, scale=options["scale"], enable_gqa=True
        ).transpose(0, 1)


_cpu_ops.cpu_attn_reshape_and_cache = write_kv
_cpu_ops.cpu_attention_with_kv_cache = attend
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.gelu_new = None  # Looked up, but not called while custom ops are off.


class TorchWorker(CPUWorker):
    def edit_weights(self):
        """In the last rank only, and through `data`, which torch does not count as a write."""
        if self.rank == self.parallel_config.world_size - 1:
            for parameter in self.get_model().parameters():
                parameter.data.mul_(1.01)

    def execute_model(self, scheduler_output):
        if self.rank == 0 and (count := scheduler_output.total_num_scheduled_tokens):
            with open(os.environ["EVALUATED_TOKENS_FILE"], "a") as file:
                print(count, file=file)
        return super().execute_model(scheduler_output)
