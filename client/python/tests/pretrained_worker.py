"""One run of a real model, for a process of its own."""

import inspect

import peft
import torch
import transformers
from tiny_models import GREEDY, forward_passes

import kvtier
from kvtier.transformers import PrefixCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP = 32


def load(variant):
    dtype = torch.bfloat16 if variant == "bfloat16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    if variant == "weights":
        model.model.layers[7].mlp.up_proj.weight.data[5, 5] += 0.5
    elif variant.startswith("lora"):
        torch.manual_seed(int(variant[-1]))
        config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return model.eval()


def prompt(name):
    """`whole` is four segments. `branch` leaves it within the third, and ends within the fifth."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    log = "".join(f"On day {day} the keeper counted {day * 7 % 23} ships. " for day in range(30))
    tokens = tokenizer(log, return_tensors="pt").input_ids
    if name == "whole":
        return tokens[:, : 4 * STEP]
    return torch.cat([tokens[:, : 2 * STEP + 9], tokens[:, -2 * STEP :]], dim=1)


@torch.no_grad()
def without_kvtier(model, input_ids):
    """The same chunking, with nothing but transformers."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    cache, length = transformers.DynamicCache(config=model.config), input_ids.shape[1]
    for end in range(STEP, length + 1, STEP):
        model(input_ids[:, end - STEP : end], logits_to_keep=1, **{name: cache})
    if length % STEP == 0:
        cache.crop(-1)
    mask = torch.ones_like(input_ids)
    return model.generate(input_ids, attention_mask=mask, **{name: cache}, **GREEDY), {}


def with_kvtier(model, runtime_dir):
    cache = PrefixCache(model, kvtier.Client(runtime_dir), tokens_per_segment=STEP)

    def generate(_, input_ids):
        output, usage = cache.generate(input_ids, **GREEDY)
        tiers = {tier.name: tokens for tier, tokens in usage.hit_tokens_by_tier.items()}
        return output, {"tiers": tiers, "reasons": usage.reasons}

    return generate


def main(output_path, runtime_dir, variant, prompts):
    """Saves what each prompt generated, and how many tokens each forward pass evaluated."""
    model = load(variant)
    generate = with_kvtier(model, runtime_dir) if runtime_dir else without_kvtier
    runs = []
    for name in prompts:
        with forward_passes(model) as sizes:
            output, run = generate(model, prompt(name))
        third_segment = output["cache" if "cache" in output else "past_key_values"].layers[0].keys
        run["third_segment"] = third_segment[0, 0, 2 * STEP : 3 * STEP].float().clone()
        run["passes"] = sizes[: len(sizes) - (len(output.logits) - 1)]
        runs.append({**run, "tokens": output.sequences, "logits": torch.stack(output.logits)})
    torch.save(runs, output_path)
