"""Finds code in a model's forward pass that the libraries did not put there.

A hook or a patch can change the KV, by state that no digest can see. So a model that has one is not
cached, unless its owner has said that the code only observes.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch.nn.modules import module as torch_module

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARIES = {"accelerate", "kernels", "peft", "torch", "transformers"}
_MARK = "_kvtier_only_observes"


def only_observes(hook: Function) -> Function:
    """Marks a function as changing nothing that the model computes, so that caching goes on."""
    setattr(hook, _MARK, True)
    return hook


def find_foreign_code(model: Any) -> str | None:
    """Names the first hook or patched `forward` that could change the KV, if there is one."""
    for place, function, owner in _functions(model):
        if not getattr(function, _MARK, False) and packages(function) - _LIBRARIES - {owner}:
            return f"{getattr(function, '__qualname__', type(function).__name__)} on {place}"
    return None


def _functions(model: Any) -> Iterator[tuple[str, object, str]]:
    """Each with its place, and the package that may have written it."""
    for hooks in (torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks):
        yield from (("every module", hook, "") for hook in hooks.values())
    classes = set()
    for name, module in model.named_modules():
        place = name or "the model"
        for hooks in filter(None, (module._forward_pre_hooks, module._forward_hooks)):
            yield from ((place, hook, "") for hook in hooks.values())
        if "forward" in vars(module):
            yield place, module.forward, ""
        elif type(module) not in classes:
            classes.add(type(module))
            # A model's own class may come from anywhere, as with trust_remote_code.
            yield place, module.forward, type(module).__module__.partition(".")[0]


def packages(function: Any) -> set[str]:
    """Where it and what it wraps were written. `functools.wraps` makes `__module__` useless."""
    while isinstance(function, functools.partial):
        function = function.func
    return {
        getattr(each, "__globals__", {}).get("__name__", type(each).__module__).partition(".")[0]
        for each in (function, inspect.unwrap(function))
    }
