"""Small random models of real architectures, and a count of the tokens that one evaluates."""

import contextlib

import tokenizers
import torch
import transformers

from kvtier.transformers import only_observes

torch.set_num_threads(1)  # At these sizes more threads only wait for each other.

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
MIXED = ["sliding_attention", "full_attention"]
MLA = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 16, "layer_types": MIXED},
    "gemma3_text": {"sliding_window": 17, "layer_types": MIXED},
    "gemma4_text": {
        "sliding_window": 6,
        "num_hidden_layers": 4,
        "layer_types": MIXED * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 300,
        "hidden_size_per_layer_input": 4,
    },
    "deepseek_v3": {**MLA, "v_head_dim": 6, "num_key_value_heads": 4},
}
GREEDY = {
    "max_new_tokens": 4,
    "do_sample": False,
    "output_logits": True,
    "return_dict_in_generate": True,
}


def tiny(model_type="llama", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **{**SIZES, **settings})
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def save_with_tokenizer(directory):
    """A folder for `from_pretrained`, whose tokens are bytes."""
    tiny().save_pretrained(directory)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: number for number, letter in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)


def prompt(length):
    return torch.randint(1, 300, (1, 200), generator=torch.Generator().manual_seed(1))[:, :length]


@contextlib.contextmanager
def forward_passes(model):
    """Yields a list that gets each pass's number of tokens, counted at the embedding."""
    sizes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(
        only_observes(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    ):
        yield sizes


def run(cache, model, length, **options):
    """The logits, the number of prompt tokens that the model evaluated, and the usage."""
    with forward_passes(model) as sizes:
        output, usage = cache.generate(prompt(length), **{**GREEDY, **options})
    return torch.stack(output.logits), sum(sizes) - (len(output.logits) - 1), usage
