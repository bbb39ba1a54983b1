"""Holds each save back until vLLM has accepted the step that computed its blocks.

With fault tolerance, an engine outlives a step that has failed halfway. Under MultiConnector, a
step can run on top of another connector's load that turns out to have failed. Either way vLLM then
declares the step's blocks contaminated, when an immediate save would have stored them already.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel
from vllm.v1.outputs import ModelRunnerOutput

from kvtier.vllm.messages import SaveJob

VLLM_KEEPS_FAILED_BLOCKS = not hasattr(EngineCoreSentinel, "_clear_contaminated_blocks")
"""vLLM 0.34 leaves a failed step's blocks in its own prefix cache."""


class HeldSaves:
    def __init__(self, discard: Callable[[list[SaveJob]], None]) -> None:
        self._discard = discard
        self._running: deque[tuple[SchedulerOutput, list[SaveJob]]] = deque()
        self._accepted: list[SaveJob] = []
        self.has_lost_step = False
        """The saves that were sent with a lost step may never be reported as ended."""

    def exchange(self, step: SchedulerOutput, saves: list[SaveJob]) -> list[SaveJob]:
        """Takes a step's own saves, and returns those that may go with it."""
        self._running.append((step, saves))
        accepted, self._accepted = self._accepted, []
        return accepted

    def around_update(
        self, update: Callable[..., Any], step: SchedulerOutput, output: ModelRunnerOutput
    ) -> Any:
        """Wraps the scheduler's `update_from_output`, which a failed step never reaches."""
        result = update(step, output)
        if any(step is each for each, _ in self._running):
            loads = output.kv_connector_output
            self.has_lost_step |= self._running[0][0] is not step
            if self.has_lost_step or (loads and (loads.invalid_block_ids or loads.failed_recving)):
                self.discard_all()  # The steps in flight have built on this one.
            while self._running[0][0] is not step:
                self._running.popleft()
            self._accepted += self._running.popleft()[1]
        return result

    def discard_all(self) -> None:
        for saves in (self._accepted, *(saves for _, saves in self._running)):
            self._discard(saves)
            saves.clear()
