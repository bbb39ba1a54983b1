"""Runs a call on an attached model and on its plain twin, and compares all that comes back."""

import copy

import torch
from tiny_models import GREEDY, forward_passes, prompt, tiny

from kvtier.transformers import attach

STEP = 8


class Twins:
    def __init__(self, client, model=None, **options):
        self.model = tiny() if model is None else model
        self.plain = copy.deepcopy(self.model)
        self.attachment = attach(self.model, client, tokens_per_segment=STEP, **options)

    @property
    def usage(self):
        return self.attachment.usage

    def generate(self, *args, **options):
        """Sets `passes` to the numbers of tokens in the attached model's forward passes."""
        options = {**GREEDY, **options}
        torch.manual_seed(7)
        expected = self.plain.generate(*args, **copy.deepcopy(options))
        after = torch.get_rng_state()
        torch.manual_seed(7)
        with forward_passes(self.model) as self.passes:
            self.output = self.model.generate(*args, **options)
        assert torch.equal(torch.get_rng_state(), after)
        assert_same(self.output, expected, exactly=not self.usage.restored_tokens)
        return self.output

    def restored(self, *args, **options):
        self.generate(*args, **options)
        assert self.usage.reasons == []
        return self.usage.restored_tokens


def assert_same(found, expected, exactly=False):
    assert type(found) is type(expected)
    if isinstance(found, torch.Tensor):
        assert torch.equal(found, expected)
        return
    assert found.keys() == expected.keys()
    tolerance = 0 if exactly else 1e-4
    for name, value in found.items():
        if name in ("cache", "past_key_values"):
            assert type(value) is type(expected[name])
            assert value.get_seq_length() == expected[name].get_seq_length()
            assert not vars(value).keys() & {"update", "reorder_cache"}
        else:
            torch.testing.assert_close(value, expected[name], atol=tolerance, rtol=tolerance)


def other_prompt(length):
    return prompt(200).flip(1)[:, :length]


def padded(*prompts, side="left"):
    width = max(each.shape[1] for each in prompts)
    input_ids = torch.zeros(len(prompts), width, dtype=torch.long)
    for row, (tokens,) in zip(input_ids, prompts, strict=True):
        row[slice(width - len(tokens), None) if side == "left" else slice(len(tokens))] = tokens
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long()}


def next_turn(output, added=3):
    return torch.cat([output.sequences, other_prompt(added)], dim=1)
