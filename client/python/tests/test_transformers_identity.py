"""A model that is hard to identify, or is switched during a call, never shares the wrong KV."""

import contextlib
from unittest import mock

import numpy as np
import peft.helpers
import pytest
import torch
from attached import STEP, Twins
from tiny_models import prompt, tiny

from kvtier.transformers import PrefixCache, UnsupportedError, only_observes


class Extra(torch.nn.Module):
    def __init__(self, state):
        super().__init__()
        self.state = state

    def get_extra_state(self):
        return self.state


def with_extra(state):
    model = tiny()
    model.extra = Extra(state)
    return model.eval()


def quantised():
    return torch.ao.quantization.quantize_dynamic(tiny(), {torch.nn.Linear}).eval()


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "build",
    [
        quantised,
        lambda: with_extra({"scales": (torch.ones(2),)}),
        lambda: with_extra(np.ones(2)),
        lambda: with_extra(torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)),
        lambda: with_extra(torch.ones(2).to_sparse()),
    ],
)
def test_state_that_cannot_be_hashed_needs_a_name(client, build):
    twins = Twins(client, build())
    with mock.patch.object(twins.model, "state_dict") as unpack:
        twins.generate(prompt(20))
    unpack.assert_not_called()
    assert twins.usage.published_tokens == 0
    assert "weights=" in twins.usage.reasons[0]
    with pytest.raises(UnsupportedError, match="weights="):
        PrefixCache(build(), client)


def test_a_named_model_may_have_any_state(client):
    twins = Twins(client, with_extra(np.ones(2)), weights="one")
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]


def test_plain_state_counts_in_the_identity_and_in_the_check(client):
    Twins(client, with_extra({"scale": [1]})).generate(prompt(20))
    assert Twins(client, with_extra({"scale": [2]})).restored(prompt(20)) == 0
    twins = Twins(client, with_extra({"scale": [1]}))
    assert twins.restored(prompt(20)) == 16
    twins.model.extra.state["scale"][0] = 3
    assert twins.restored(prompt(20)) == 0


def test_attention_modules_that_stop_being_causal_are_noticed(client):
    twins = Twins(client)
    twins.generate(prompt(20))
    for model in (twins.model, twins.plain):
        for layer in model.model.layers:
            layer.self_attn.is_causal = False
    twins.generate(prompt(30))
    assert (twins.usage.restored_tokens, twins.usage.published_tokens) == (0, 0)
    assert "attend to later" in twins.usage.reasons[0]


def config_is_not_json(model):
    model.config.note = np.float32(1.5)


def state_dict_fails(model):
    model.register_state_dict_pre_hook(lambda *_: 1 / 0)


@pytest.mark.parametrize("when", ["before attach", "after attach", "during the call"])
@pytest.mark.parametrize("spoil", [config_is_not_json, state_dict_fails])
def test_a_failure_to_identify_the_model_costs_no_call(client, spoil, when):
    model = tiny()
    if when == "before attach":
        spoil(model)
    twins = Twins(client, model)
    if when == "after attach":
        spoil(model)
    hook = only_observes(lambda *_: spoil(model) if when == "during the call" else None)
    with model.register_forward_hook(hook):
        twins.generate(prompt(20))
    assert twins.usage.published_tokens == 0
    assert "cannot identify" in twins.usage.reasons[0]
    with pytest.raises(UnsupportedError, match="cannot identify"):
        PrefixCache(model, client)


@pytest.mark.parametrize(("error", "tries"), [(RuntimeError, 1), (torch.OutOfMemoryError, 2)])
def test_a_failed_trial_run_is_repeated_only_if_memory_was_short(client, error, tries):
    model, failures = tiny(), []

    def fail_on_two_rows(_, inputs):
        if len(inputs[0]) == 2:
            failures.append(None)
            raise error("two rows")

    model.model.embed_tokens.register_forward_pre_hook(only_observes(fail_on_two_rows))
    twins = Twins(client, model)
    twins.generate(prompt(20))
    assert "two rows" in twins.usage.reasons[0]
    assert len(failures) == tries


def with_two_adapters():
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny(num_hidden_layers=3), config)
    model.add_adapter("other", config)
    return model.eval()


@contextlib.contextmanager
def other_adapter(model):
    model.set_adapter("other")
    yield
    model.set_adapter("default")


SWITCHES = {
    "disabled": lambda model: model.disable_adapter(),
    "other": other_adapter,
    "scaled": lambda model: peft.helpers.rescale_adapter_scale(model, 0.5),
    "chosen": lambda model: model._enable_peft_forward_hooks(adapter_names=["other"]),
    "not causal": lambda model: mock.patch.object(model.config, "is_causal", False, create=True),
}


@contextlib.contextmanager
def switched_for_one_layer(model, switch):
    """Does in the middle of each forward pass what another thread might."""
    layer, stack = model.get_base_model().model.layers[1], contextlib.ExitStack()

    @only_observes
    def enter(*_):
        stack.enter_context(switch(model))

    leave = only_observes(lambda *_: stack.close())
    with layer.register_forward_pre_hook(enter), layer.register_forward_hook(leave):
        yield


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_switch_that_is_undone_during_the_call_is_noticed(client, switch):
    model = with_two_adapters()
    twins, cache = Twins(client, model), PrefixCache(model, client, tokens_per_segment=STEP)
    with switched_for_one_layer(model, SWITCHES[switch]):
        model.generate(prompt(20), max_new_tokens=2)
        assert twins.usage.reasons == ["the model changed during the call"]
        assert cache.prefill(prompt(20)).usage.reasons == ["the model changed during the prefill"]
    assert [twins.restored(prompt(20)) for _ in range(2)] == [0, 19]
    assert [cache.prefill(prompt(20)).usage.restored_tokens for _ in range(2)] == [0, 16]


def test_an_adapter_scale_that_cannot_be_hashed_is_refused(client):
    model = with_two_adapters()
    model.get_base_model().model.layers[0].self_attn.k_proj.set_scale("default", torch.tensor(2.0))
    with pytest.raises(UnsupportedError, match="adapter scale"):
        PrefixCache(model, client)
