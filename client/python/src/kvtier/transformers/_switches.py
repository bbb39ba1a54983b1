"""Notices what another thread switches while a model runs, even if it is switched back.

PEFT chooses adapters, and transformers applies `is_causal=False`, by editing the shared model for
the length of a `with` block or a call. Identifying the model before and after would miss that.
"""

import copy
from collections.abc import Collection, Sequence
from typing import Any

_ADAPTER_SETTINGS = ("_disable_adapters", "_active_adapter", "merged_adapters", "scaling")


class AdapterState:
    """How one module of PEFT's was set when the model was identified."""

    def __init__(self, module: Any) -> None:
        self._now = now = vars(module)
        self.settings = {name: copy.copy(now[name]) for name in _ADAPTER_SETTINGS if name in now}
        self._hooks = len(now["_forward_pre_hooks"])  # `adapter_names=` works through a hook.

    def has_changed(self) -> bool:
        now = self._now
        for name, value in self.settings.items():
            if now[name] != value:
                return True
        return len(now["_forward_pre_hooks"]) != self._hooks


class Switches:
    """Each layer looks at its share of the adapters, so a forward pass looks at each about once."""

    def __init__(
        self, configs: Sequence[Any], adapters: Sequence[AdapterState], layers: Collection[int]
    ) -> None:
        self.moved = False
        self._configs = [vars(config) for config in configs]
        self._shares = {
            layer: adapters[number % max(1, len(adapters)) :: len(layers)]
            for number, layer in enumerate(layers)
        }

    def look(self, layer: int) -> None:
        for config in self._configs:
            self.moved |= not config.get("is_causal", True)
        for adapter in self._shares.get(layer, ()):
            self.moved |= adapter.has_changed()
