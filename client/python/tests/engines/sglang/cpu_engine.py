"""usage: cpu_engine.py ANSWER_FD SERVER_FLAG...

SGLang's own engine on the CPU, from the PyPI wheel, which has only CUDA's compiled kernels. It
answers each line of token ids on its input, and changes a weight for the line "update".
SGLang's processes import this file again.
"""

import argparse
import json
import os
import sys

import sglang
import torch
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.mem_cache.pool_host import common, mha
from sglang.srt.models.llama import LlamaModel
from sglang.srt.server_args import ServerArgs
from support import eventually

SAMPLING = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}


def copy_tokens(src_layers, dst_layers, src_indices, dst_indices, page_size):
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]


def counted_forward(model, input_ids, *arguments, forward=LlamaModel.forward, **options):
    with open(os.environ["EVALUATED_TOKENS_FILE"], "a") as file:
        print(len(input_ids), file=file)
    return forward(model, input_ids, *arguments, **options)


mha.transfer_kv_direct = copy_tokens
common._cuda_host_register = lambda *_, **__: None
rotary._is_cpu = True  # Selects SGLang's own rotary embedding in torch.
LlamaModel.forward = counted_forward


def update_weights(engine):
    """Names no version, and does not flush."""
    tensors = [("model.layers.0.input_layernorm.weight", torch.ones(576))]
    engine.begin_weight_update()
    success, message = engine.update_weights_from_tensor(tensors, flush_cache=False)
    assert success, message
    engine.end_weight_update()


def main(answer_fd, *flags):
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    engine = sglang.Engine(server_args=ServerArgs.from_cli_args(parser.parse_args(flags)))
    with open(int(answer_fd), "w") as answers:
        for line in sys.stdin:
            if line.strip() == '"update"':
                update_weights(engine)
                continue
            # Empties SGLang's own two caches, so that only kvtier can give a hit.
            eventually(lambda: engine.flush_cache().success)
            reply = engine.generate(
                input_ids=json.loads(line),
                sampling_params=SAMPLING,
                return_logprob=True,
                top_logprobs_num=20,
            )
            answer = [reply["output_ids"], reply["meta_info"]["output_top_logprobs"]]
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
