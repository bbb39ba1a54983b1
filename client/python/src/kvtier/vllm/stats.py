"""The connector's statistics, which vLLM carries from the scheduler and the ranks to its front end.

There they become a line of vLLM's periodic log, and series of its /metrics.
"""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from prometheus_client import Counter, Histogram
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

_MOST_UNTAKEN = 65536
_SECONDS = "seconds"
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 30)


class _Metric(NamedTuple):
    label: str
    text: str


_METRICS = {
    "lookups": _Metric(
        "result", "Lookups in kvtier: hit, not_needed, declined, error, or why they found no more."
    ),
    "hit_tokens": _Metric("tier", "Tokens that vLLM began to load from kvtier."),
    "loads": _Metric("result", "Loads from kvtier, for each rank."),
    "saved_segments": _Metric("outcome", "Segments offered to kvtier, for each rank."),
    "router_events": _Metric("event", "KV events about what kvtier holds."),
    _SECONDS: _Metric("action", "How long the engine waited for a lookup, load or save in kvtier."),
}


class KvtierStats(KVConnectorStats):  # type: ignore[misc, unused-ignore]
    """`data` maps "metric.label" to a list of observations."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: KVConnectorStats) -> KvtierStats:
        for key, values in other.data.items():
            self.data.setdefault(key, []).extend(values)
        return self

    def reduce(self) -> dict[str, int | float]:
        summary = {}
        for key, values in sorted(self.data.items()):
            metric, label = key.split(".")
            if metric == _SECONDS:
                summary[f"kvtier_mean_{label}_ms"] = round(1000 * statistics.fmean(values), 2)
            else:
                summary[f"kvtier_{metric}_{label}"] = sum(values)
        return summary


class Recorder:
    """Any thread may add."""

    def __init__(self) -> None:
        self._observations: deque[tuple[str, float]] = deque(maxlen=_MOST_UNTAKEN)

    def add(self, metric: str, label: str, value: float = 1) -> None:
        """`label` must be one of a few fixed words."""
        self._observations.append((f"{metric}.{label.lower()}", value))

    def take(self) -> KvtierStats | None:
        data: dict[str, list[float]] = {}
        for _ in range(len(self._observations)):
            key, value = self._observations.popleft()
            data.setdefault(key, []).append(value)
        return KvtierStats(data) if data else None


def stats_of(data: Mapping[str, list[float]] | None) -> KvtierStats:
    """A copy, because vLLM gives the same data to each of its loggers."""
    return KvtierStats({key: list(values) for key, values in (data or {}).items()})


class KvtierPromMetrics(KVConnectorPromMetrics):  # type: ignore[misc, unused-ignore]
    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)
        self._families = {
            name: metric_types[Histogram if name == _SECONDS else Counter](
                name=f"vllm:kvtier_{name}",
                documentation=metric.text,
                labelnames=[*labelnames, metric.label],
                **({"buckets": _BUCKETS} if name == _SECONDS else {}),
            )
            for name, metric in _METRICS.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, values in transfer_stats_data.items():
            metric, label = key.split(".")
            series = self._families[metric].labels(*self.per_engine_labelvalues[engine_idx], label)
            if metric == _SECONDS:
                for value in values:
                    series.observe(value)
            else:
                series.inc(sum(values))
