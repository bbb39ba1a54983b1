"""Small random models of real architectures, and a count of the tokens that one evaluates."""

import contextlib

import torch
import transformers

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


def prompt(length):
    return torch.randint(1, 300, (1, 200), generator=torch.Generator().manual_seed(1))[:, :length]


@contextlib.contextmanager
def forward_passes(model):
    """Yields a list that gets each pass's number of tokens, counted at the embedding."""
    sizes = []
    embedding = model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1])):
        yield sizes
