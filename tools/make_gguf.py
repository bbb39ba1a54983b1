#!/usr/bin/env python3
"""Makes a GGUF file for llama.cpp, from a Hugging Face model or with random weights.

    make_gguf.py OUT.gguf --model HuggingFaceTB/SmolLM2-135M-Instruct [--type q8_0] [--layers N]
    make_gguf.py OUT.gguf --random llama|gemma2|mamba|lfm2 [--layers N] [--width N] [--seed N]

--model takes Llama models with a BPE tokenizer and plain rope; llama.cpp's own converter takes
others. A random model has one token for each byte. gemma2 has sliding-window layers, mamba is
recurrent, and lfm2 is a hybrid. Run it with the Python that tools/llama-cpp-env installs.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import safetensors
from huggingface_hub import snapshot_download

Weights = npt.NDArray[np.float32]
Shapes = dict[str, tuple[int, ...]]

ARCHITECTURES = ("llama", "gemma2", "mamba", "lfm2")
TYPES = ("f16", "q8_0", "q4_0")
RANDOM_VOCABULARY = 3 + 256
RANDOM_HEAD = 64
RANDOM_WINDOW = 128


def convert(out: Path, model: str, weight_type: str = "q8_0", layers: int | None = None) -> None:
    """`layers` keeps only the first so many, which makes a faster model that writes nonsense."""
    folder = Path(model)
    if not folder.is_dir():
        patterns = ["*.json", "model*.safetensors", "merges.txt"]
        folder = Path(str(snapshot_download(model, allow_patterns=patterns)))
    config = json.loads((folder / "config.json").read_text())
    if config["model_type"] != "llama" or config.get("rope_scaling"):
        raise SystemExit(f"{model} is not a Llama model with plain rope; use llama.cpp's converter")
    layers = min(layers or config["num_hidden_layers"], config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}

    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name(Path(model).name)
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    _add_bpe_tokenizer(writer, folder, config["vocab_size"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    for name, weights in _read_tensors(folder):
        if count := heads.get(name.split(".")[-2]):
            # Hugging Face's rope pairs the halves of a head, and llama.cpp's pairs neighbours.
            pairs = weights.reshape(count, 2, -1, *weights.shape[1:]).swapaxes(1, 2)
            weights = pairs.reshape(weights.shape)
        if new_name := names.get_name(name, try_suffixes=(".weight", ".bias")):
            _add_tensor(writer, new_name, weights, weight_type)
    _finish(writer)


def make_random(
    out: Path,
    architecture: str = "llama",
    weight_type: str = "f16",
    layers: int = 2,
    width: int = 128,
    seed: int = 0,
    tensors_per_file: int = 0,
    experts: int = 0,
    long_rope_from: int = 0,
) -> None:
    """`tensors_per_file` splits the model into files named OUT-00001-of-0000N.gguf.

    A llama may be a mixture of `experts`. In a context larger than `long_rope_from`, the slowest
    frequency of its rope changes, which the first few tokens do not feel.
    """
    writer = gguf.GGUFWriter(out, architecture, split_max_tensors=tensors_per_file)
    writer.add_name(f"random {architecture}")
    writer.add_block_count(layers)
    writer.add_context_length(1 << 17)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(2 * width)
    writer.add_head_count(0 if architecture == "mamba" else width // RANDOM_HEAD)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "gemma2":
        writer.add_sliding_window(RANDOM_WINDOW)
    elif architecture == "mamba":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * width)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(32)
    elif architecture == "lfm2":
        writer.add_head_count_kv([n % 2 * width // RANDOM_HEAD for n in range(layers)])
        writer.add_shortconv_l_cache(3)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if long_rope_from:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(long_rope_from)
        for name, slowest in {"short": 100, "long": 10}.items():
            factors = np.array([1] * (RANDOM_HEAD // 2 - 1) + [slowest], np.float32)
            writer.add_tensor(f"rope_factors_{name}.weight", factors)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))])
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL] + [kinds.BYTE] * 256)

    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd.weight": (RANDOM_VOCABULARY, width), f"{last_norm}.weight": (width,)}
    for layer in range(layers):
        for name, shape in _layer_shapes(architecture, layer, width, experts).items():
            shapes[f"blk.{layer}.{name}"] = shape
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        weights = random.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)
        if name.endswith("ssm_a"):
            weights = -np.abs(weights)
        _add_tensor(writer, name, weights + np.float32("norm" in name), weight_type)
    _finish(writer)


def make_random_lora(out: Path, width: int = 128, seed: int = 0) -> None:
    """An adapter for the first layer of a random llama."""
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    random = np.random.default_rng(seed)
    for part, shape in {"a": (8, width), "b": (width, 8)}.items():
        weights = random.standard_normal(shape, np.float32) / 8
        writer.add_tensor(f"blk.0.attn_v.weight.lora_{part}", weights)
    _finish(writer)


def _layer_shapes(architecture: str, layer: int, width: int, experts: int) -> Shapes:
    norm, square, wide = (width,), (width, width), 2 * width
    if architecture == "mamba":
        return {
            "attn_norm.weight": norm,
            "ssm_in.weight": (2 * wide, width),
            "ssm_conv1d.weight": (wide, 4),
            "ssm_conv1d.bias": (wide,),
            "ssm_x.weight": (32 + 2 * 16, wide),
            "ssm_dt.weight": (wide, 32),
            "ssm_dt.bias": (wide,),
            "ssm_a": (wide, 16),
            "ssm_d": (wide,),
            "ssm_out.weight": (width, wide),
        }
    shapes: Shapes = {"attn_norm": norm, "ffn_norm": norm, "ffn_down": (width, wide)}
    shapes |= {"ffn_gate": (wide, width), "ffn_up": (wide, width)}
    if experts:
        for name in ("ffn_down", "ffn_gate", "ffn_up"):
            shapes[f"{name}_exps"] = (experts, *shapes.pop(name))
        shapes["ffn_gate_inp"] = (experts, width)
    if architecture == "lfm2" and layer % 2 == 0:
        shapes |= {"shortconv.conv": (width, 3), "shortconv.in_proj": (3 * width, width)}
        shapes |= {"shortconv.out_proj": square}
    else:
        shapes |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), square)
        if architecture == "lfm2":
            shapes |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (RANDOM_HEAD,))
    if architecture == "gemma2":
        shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), norm)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def _read_tensors(folder: Path) -> Iterator[tuple[str, Weights]]:
    deserialize: Any = safetensors.deserialize  # Its stub has no types.
    for file in sorted(folder.glob("model*.safetensors")):
        for name, tensor in sorted(deserialize(file.read_bytes())):
            if tensor["dtype"] == "BF16":  # NumPy lacks it. It is the upper half of a float32.
                flat = (np.frombuffer(tensor["data"], "<u2").astype("<u4") << 16).view("<f4")
            else:
                flat = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
            yield name, flat.astype(np.float32).reshape(tensor["shape"])


def _add_bpe_tokenizer(writer: Any, folder: Path, size: int) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in tokenizer["model"]["vocab"].items()} | added
    kinds = gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([texts.get(n, f"[PAD{n}]") for n in range(size)])
    writer.add_token_types([kinds.CONTROL if n in added else kinds.NORMAL for n in range(size)])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)


def _add_tensor(writer: Any, name: str, weights: Weights, weight_type: str) -> None:
    """As in llama.cpp's converter, vectors and small matrices stay in float32."""
    small = weights.ndim == 1 or weights.shape[-1] % 32
    kind = gguf.GGMLQuantizationType["F32" if small else weight_type.upper()]
    writer.add_tensor(name, gguf.quantize(weights, kind), raw_dtype=kind)


def _finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--model", help="a Hugging Face name or a folder")
    source.add_argument("--random", choices=ARCHITECTURES)
    parser.add_argument("--type", choices=TYPES, default="q8_0", help="of the weights")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--width", type=int, default=128, help=f"a multiple of {RANDOM_HEAD}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.width < RANDOM_HEAD or options.width % RANDOM_HEAD:
        parser.error(f"--width is {options.width}; it must be a multiple of {RANDOM_HEAD}")
    if options.model:
        convert(options.out, options.model, options.type, options.layers)
    else:
        layers = options.layers or 2
        make_random(options.out, options.random, options.type, layers, options.width, options.seed)


if __name__ == "__main__":
    main()
