"""What the adapter refuses, because a restored prefix would not equal a computed one."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import torch
from transformers import GenerationConfig, GenerationMixin

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The parameters of `generate` that neither reach the model nor touch its cache.
_HARMLESS = {
    "generation_config",
    "logits_processor",
    "negative_prompt_attention_mask",
    "negative_prompt_ids",
    "prefix_allowed_tokens_fn",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
# For these, False is the same as leaving them out. That is not so for others, such as is_causal.
_OFF_BY_DEFAULT = {"output_router_logits", "synced_gpus", "trust_remote_code"}
# The values that these generation settings may have, the usual one first. transformers ignores the
# "hybrid" that many models' own settings name.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "cache_implementation": (None, "hybrid"),
    "use_cache": (True,),
    "prefill_chunk_size": (None,),
    "token_healing": (None, False),
    "prompt_lookup_num_tokens": (None,),
    "assistant_early_exit": (None,),
    "use_mtp": (None, False),
    "is_assistant": (None, False),
    # These select a decoding loop from the Hub.
    "penalty_alpha": (None, 0),
    "dola_layers": (None,),
    "num_beam_groups": (None, 1),
    "constraints": (None,),
    "force_words_ids": (None,),
}
_SETTINGS = frozenset(GenerationConfig().to_dict())


class UnsupportedError(ValueError):
    """A model or a request whose cache cannot be restored exactly."""

    def __init__(self, what: str, remedy: str = "call the model without kvtier") -> None:
        super().__init__(f"kvtier cannot restore {what}; {remedy}")
        self.what = what


def refusing_on_failure(examine: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A model can hold anything, so a function that examines one can fail in any way."""

    @functools.wraps(examine)
    def refusing(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return examine(*args, **kwargs)
        except UnsupportedError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise UnsupportedError(f"for a model that it cannot identify ({cause})") from error

    return refusing


def base_model(model: Any) -> Any:
    """The transformers model inside the wrappers of torch.compile and PEFT."""
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_model(model: Any) -> None:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise UnsupportedError(f"the EncoderDecoderCache of {name}")
    if getattr(model, "_is_stateful", False) or not model._supports_default_dynamic_cache():
        raise UnsupportedError(f"the recurrent or custom state of {name}")
    if model.device.type == "meta":
        raise UnsupportedError(
            f"into a {name} whose first layer is offloaded",
            "keep that layer in memory, and name the model's revision with weights=",
        )
    if (getattr(model, "_tp_size", 1) or 1) > 1 or getattr(model, "_is_fsdp_managed_module", False):
        raise UnsupportedError(f"into a {name} that is split between processes")
    for config in configs(model):
        # Gemma 4's "vision" leaves text causal.
        both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
        if both_ways or not getattr(config, "is_causal", True):
            raise UnsupportedError(f"{name}, whose tokens attend to later ones")
    rope = rope_parameters(model)
    for parameters in (rope, *(each for each in rope.values() if isinstance(each, Mapping))):
        kind = str(parameters.get("rope_type"))
        if "dynamic" in kind or kind == "longrope":
            raise UnsupportedError(f"keys under rope_type {kind!r}, which vary with the length")
    for adapter, config in getattr(model, "peft_config", {}).items():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UnsupportedError(
                f"the {type(config).__name__} {adapter!r}, which reads the prompt"
            )


@refusing_on_failure
def check_generation(model: Any, generate: object, padded: bool = False) -> None:
    """That `generate` is transformers' own, and gives the model nothing but the prompt's tokens."""
    name, parameters = type(model).__name__, inspect.signature(model.forward).parameters
    methods = {
        "generate": (generate, GenerationMixin),
        "prepare_inputs_for_generation": (model.prepare_inputs_for_generation, type(model)),
        "_prepare_position_ids_for_generation": (
            model._prepare_position_ids_for_generation,
            GenerationMixin,
        ),
    }
    for method, (found, owner) in methods.items():
        if getattr(found, "__func__", None) is not getattr(owner, method):
            raise UnsupportedError(f"into a {name} that has a `{method}` of its own")
    if "attention_mask" not in parameters:
        raise UnsupportedError(f"into a {name}, which takes no attention_mask")
    chunked = getattr(model.config.get_text_config(decoder=True), "attention_chunk_size", None)
    if padded and (chunked or "position_ids" not in parameters):
        raise UnsupportedError(
            f"padded prompts for a {name}, whose KV may depend on the padding",
            "pass one prompt at a time",
        )


def configs(model: Any) -> list[Any]:
    """The model's own, and that of its text decoder if that is another."""
    text = model.config.get_text_config(decoder=True)
    return [text] if text is model.config else [model.config, text]


def rope_parameters(model: Any) -> Mapping[str, Any]:
    return getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}


def check_prompt(input_ids: torch.Tensor, attention_mask: torch.Tensor | None) -> None:
    if input_ids.ndim != 2 or input_ids.shape[0] != 1 or input_ids.shape[1] == 0:
        shape = tuple(input_ids.shape)
        raise UnsupportedError(f"input_ids of shape {shape}", "pass one prompt, or use `attach`")
    if attention_mask is not None and not attention_mask.all():
        raise UnsupportedError("a prompt whose attention_mask has zeros", "pass it unpadded")


def check_options(model: Any, options: Mapping[str, Any]) -> None:
    given = {name for name, value in options.items() if value is not None}
    given -= {name for name in _OFF_BY_DEFAULT if options.get(name) is False}
    if inputs := sorted(given - _HARMLESS - _SETTINGS):
        raise UnsupportedError(f"a prompt that comes with {', '.join(inputs)}", "leave that out")
    for name, allowed in _ALLOWED.items():
        if (value := setting(model, options, name, allowed[0])) not in allowed:
            raise UnsupportedError(f"into a run with {name}={value!r}", f"pass {name}={allowed[0]}")


def setting(model: Any, options: Mapping[str, Any], name: str, default: object) -> Any:
    """The value that `generate` will use."""
    if name in options:
        return options[name]
    for config in (options.get("generation_config"), model.generation_config):
        if (value := getattr(config, name, None)) is not None:
            return value
    return default
