"""Follows what vLLM does without telling a connector: calls to the ranks, and resets of its caches.

Every route to the weights that vLLM offers is a call to the ranks: reload_weights, apply_model,
collective_rpc, weight transfer and sleep. Any call that is not listed here counts as one.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore, EngineCoreProc
from vllm.v1.executor import Executor, UniProcExecutor

from kvtier._engines.faults import FaultLog
from kvtier._engines.hooks import wrapped
from kvtier.vllm.adapters import Adapters
from kvtier.vllm.weights import EngineCache, Weights

_LEAVE_WEIGHTS_ALONE = (
    "add_lora",
    "check_health",
    "compute_weight_checksums",
    "discard",
    "execute_dummy_batch",
    "execute_model",
    "flush_aux_output",
    "get_kv_connector_handshake_metadata",
    "get_supported_tasks",
    "handle_ft_command",
    "has_incomplete_weight_update",
    "list_loras",
    "pin_lora",
    "probe_forward",
    "profile",
    "release_late_interaction_query_cache",
    "remove_lora",
    "reset_encoder_cache",
    "reset_mm_cache",
    "sample_tokens",
    "set_kv_cache_reclaimable",
    "shutdown",
    "supports_draft_weight_updates",
    "synchronize_device",
    "take_draft_token_ids",
)
_LEAVE_ADAPTERS_ALONE = ("sleep", "wake_up")


class EngineWatch:
    def __init__(
        self, core: EngineCore, around_reset: Callable[[Callable[[], bool]], bool], faults: FaultLog
    ) -> None:
        executor = core.model_executor
        self.call_ranks: Callable[..., list[Any]] = executor.collective_rpc
        """For our own calls, which are not watched."""
        self.weights = Weights(self.call_ranks, is_model_exposed(core, executor), faults)
        self.adapters = Adapters(faults)
        self.prefix_cache, self.encoder_cache = EngineCache(), EngineCache()
        self._around_reset = around_reset
        scheduler: Any = core.scheduler
        self._hooks = contextlib.ExitStack()
        self._hooks.enter_context(wrapped(executor, "collective_rpc", self._call))
        self._hooks.enter_context(
            wrapped(scheduler.kv_cache_manager, "reset_prefix_cache", self._reset)
        )

    def have_weights_changed(self) -> bool:
        if changed := self.weights.have_changed():
            self.prefix_cache.note_new_weights()
            self.encoder_cache.note_new_weights()
        return changed

    def close(self) -> None:
        self._hooks.close()

    def _call(self, call: Callable[..., Any], method: object, *rest: Any, **options: Any) -> Any:
        if method == "add_lora":
            arguments = options.get("args") or (rest[1] if len(rest) > 1 else ())
            self.adapters.note_use(arguments[0] if arguments else None)
        elif method == "reset_encoder_cache":
            self.encoder_cache.note_reset()
        elif method not in _LEAVE_WEIGHTS_ALONE:
            self.weights.is_suspect = True
            if method not in _LEAVE_ADAPTERS_ALONE:
                self.adapters.distrust_all()
        return call(method, *rest, **options)

    def _reset(self, reset: Callable[[], bool]) -> bool:
        """A reset may be the only sign of an update that a worker's own code has made."""
        self.weights.is_suspect = True
        if has_reset := self._around_reset(reset):
            self.prefix_cache.note_reset()
        return has_reset


def is_model_exposed(core: EngineCore, executor: Executor) -> bool:
    """Whether the model is in the user's own process, or in workers that their own code runs."""
    in_process = isinstance(executor, UniProcExecutor) and not isinstance(core, EngineCoreProc)
    return in_process or not type(executor).__module__.startswith("vllm.")
