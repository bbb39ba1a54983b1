"""Reads the arguments of one call of `generate`."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from transformers import GenerationMixin

from kvtier.transformers._support import UnsupportedError, check_options, setting

Tokens = npt.NDArray[np.int64]

_CACHE_NAMES = ("cache", "past_key_values")
_POSITIONAL = [
    name
    for name, parameter in inspect.signature(GenerationMixin.generate).parameters.items()
    if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
][1:]


class Row(NamedTuple):
    """The first run of a prompt's tokens that the attention mask leaves visible."""

    start: int
    """The column of its first token."""
    tokens: Tokens


class Call:
    """Raises UnsupportedError for what cannot be cached, and for what `generate` would refuse."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        positional = dict(zip(_POSITIONAL, args, strict=False))
        if len(args) > len(positional) or positional.keys() & kwargs.keys():
            raise UnsupportedError("into a call whose arguments do not fit `generate`")
        self.options = positional | dict(kwargs)
        """All arguments by name, apart from the cache."""
        caches = _take(self.options, _CACHE_NAMES)
        rest = dict(self.options)
        prompts, masks = _take(rest, ("inputs", "input_ids")), _take(rest, ("attention_mask",))
        check_options(model, rest)
        self._setting = functools.partial(setting, model, rest)
        for name in ("output_attentions", "output_hidden_states"):
            if self._setting(name, False):
                raise UnsupportedError(f"the {name} of a prompt", "leave that out")
        for name in ("num_beams", "num_return_sequences", "max_new_tokens", "max_length"):
            if not isinstance(self._setting(name, None), Integral | None):
                raise UnsupportedError(f"into a run whose {name} is not an integer", "pass one")
        if len(prompts) != 1 or len(caches) > 1 or not _is_token_ids(prompts[0]):
            raise UnsupportedError("a prompt that is not a tensor of [prompts, tokens] ids")

        self.input_ids: torch.Tensor = prompts[0]
        self.cache: Any = caches[0] if caches else None
        self.width: int = self.input_ids.shape[1]
        self.beams: bool = (self._setting("num_beams", 1) or 1) > 1
        self.copies = copies(model, rest)
        self.cache_escapes = bool(caches or self._setting("return_dict_in_generate", False))
        tokens = self.input_ids.cpu().numpy().astype(np.int64)
        mask = self._mask(tokens, masks[0] if masks else None)
        self.prompt_tokens = int(mask.sum())
        self.padded = not mask.all()
        self.right_padded = not mask[:, -1].all()
        self.rows = [_row(*pair) for pair in zip(tokens, mask, strict=True)]

    @property
    def most_new_tokens(self) -> int:
        count = self._setting("max_new_tokens", None)
        if count is None:  # Without a limit, transformers generates 20 tokens.
            count = (self._setting("max_length", None) or self.width + 20) - self.width
        return int(count)

    def end_tokens(self) -> list[int]:
        """What `generate` ends a row with, or fills it with while other rows go on."""
        return self._ids("eos_token_id") + self._ids("pad_token_id")

    def _ids(self, name: str) -> list[int]:
        value = self._setting(name, None)
        return [] if value is None else torch.as_tensor(value).flatten().tolist()

    def _mask(self, tokens: Tokens, mask: Any) -> npt.NDArray[np.bool_]:
        if mask is None:
            padding = set(self._ids("pad_token_id")) - set(self._ids("eos_token_id"))
            if np.isin(tokens, list(padding)).any():  # transformers would guess a mask.
                raise UnsupportedError("a prompt with padding tokens", "pass its attention_mask")
            return np.ones(tokens.shape, bool)
        fits = isinstance(mask, torch.Tensor) and mask.shape == tokens.shape
        if not fits or not ((mask == 0) | (mask == 1)).all() or not mask.any(dim=1).all():
            raise UnsupportedError(
                "under an attention_mask that does not mark the tokens of input_ids",
                "pass whole prompts",
            )
        visible: npt.NDArray[np.bool_] = mask.bool().cpu().numpy()
        return visible


def copies(model: Any, options: Mapping[str, Any]) -> int:
    """How many rows `generate` makes of each prompt."""
    names = ("num_beams", "num_return_sequences")
    return max(setting(model, options, name, 1) or 1 for name in names)


def _take(options: dict[str, Any], names: Sequence[str]) -> list[Any]:
    return [value for name in names if (value := options.pop(name, None)) is not None]


def _is_token_ids(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.ndim == 2
        and value.dtype in (torch.int32, torch.int64)
        and value.numel() > 0
        and not value.is_meta
        and bool(((value >= 0) & (value < 2**31 - 1)).all())
    )


def _row(tokens: Tokens, mask: npt.NDArray[np.bool_]) -> Row:
    start = int(mask.argmax())
    length = int(np.append(mask[start:], False).argmin())
    return Row(start, tokens[start : start + length])
