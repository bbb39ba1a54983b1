"""Namespaces: everything besides the prompt that changes a segment's bytes."""

import enum
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from kvtier._digest import Field, digest_fields
from kvtier.errors import CacheError
from kvtier.v1 import cache_pb2 as pb

_TEXTS = (
    "model",
    "engine",
    "engine_format",
    "weights",
    "quantization",
    "key_dtype",
    "value_dtype",
    "rope",
    "layout",
    "hash_scheme",
    "tenant",
)
_NUMBERS = ("first_layer", "layer_count", "tokens_per_segment")
_FRESH_SECONDS = 2


class HitRule(enum.IntEnum):
    EVERY_SEGMENT = 0
    """Full attention."""
    TRAILING_WINDOW = 1
    """Sliding attention: a hit needs the last `window_segments` segments."""
    SNAPSHOT = 2
    """Recurrent state: a hit needs the segment of exactly its last position."""


@dataclass(frozen=True)
class Group:
    """Layers that share a hit rule. `replicated` is for MLA: all tensor ranks have equal bytes."""

    rule: HitRule = HitRule.EVERY_SEGMENT
    window_segments: int = 0
    replicated: bool = False

    def __post_init__(self) -> None:
        if self.rule == HitRule.TRAILING_WINDOW:
            _check_range("window_segments", self.window_segments, 1, 2**32 - 1)
        elif self.window_segments:
            raise ValueError(
                f"window_segments is {self.window_segments}, but the rule is not a trailing window"
            )


@dataclass(frozen=True, kw_only=True)
class NamespaceSpec:
    """Workers share segments only if all of this is equal.

    Leave out process ids, addresses and device ordinals, so that entries survive restarts. A rank's
    shard number is `pipeline_rank * tensor_parallel + tensor_rank`.
    """

    model: str
    tokens_per_segment: int
    engine: str = ""
    engine_format: str = ""
    weights: str = ""
    quantization: str = ""
    key_dtype: str = ""
    value_dtype: str = ""
    rope: str = ""
    layout: str = ""
    first_layer: int = 0
    layer_count: int = 0
    hash_scheme: str = ""
    tenant: str = ""
    extras: Mapping[str, str] = field(default_factory=dict)
    groups: Sequence[Group] = (Group(),)
    tensor_parallel: int = 1
    pipeline_parallel: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "extras", dict(self.extras))
        object.__setattr__(self, "groups", tuple(self.groups))
        texts = [getattr(self, name) for name in _TEXTS] + [*self.extras, *self.extras.values()]
        for text in texts:
            if not isinstance(text, str):
                raise TypeError(f"{text!r} in the namespace is not text; pass a str")
        _check_range("the size of model", len(self.model.encode()), 1, 256)
        _check_range("the size of all texts", len("".join(texts).encode()), 1, 65536)
        _check_range("tokens_per_segment", self.tokens_per_segment, 1, 2**20)
        _check_range("the number of groups", len(self.groups), 1, 32)
        _check_range("tensor_parallel", self.tensor_parallel, 1, 256)
        _check_range("pipeline_parallel", self.pipeline_parallel, 1, 256 // self.tensor_parallel)

    def digest(self) -> bytes:
        """The namespace's id; docs/reference/protocol.md defines it."""
        fields: list[Field] = [("scheme", "kvtier-namespace-v1")]
        for name in (*_TEXTS, *_NUMBERS, "tensor_parallel", "pipeline_parallel"):
            fields.append((name, getattr(self, name)))
        for group in self.groups:
            fields.append(("rule", group.rule))
            fields.append(("window_segments", group.window_segments))
            fields.append(("replicated", group.replicated))
        for name in sorted(self.extras, key=str.encode):
            fields += [("extra_name", name), ("extra_value", self.extras[name])]
        return digest_fields(fields)


class Namespace:
    """From `Client.open`. The client closes it in the daemon when its last reference goes."""

    def __init__(self, spec: NamespaceSpec) -> None:
        self.spec = spec
        self.id = spec.digest()
        self.generation: int | None = None
        """Rises when an operator invalidates the namespace. The client shows the first value it got
        to every later daemon, which refuses the namespace if it has been invalidated since."""
        self.error: CacheError | None = None
        """Why the daemon refused the latest attempt to open it. Each call tries again."""
        self._created = time.time()
        self._tried = False
        self._request = pb.OpenNamespaceRequest(
            description=pb.NamespaceDescriptor(
                extras=spec.extras, **{name: getattr(spec, name) for name in _TEXTS + _NUMBERS}
            ),
            groups=[vars(group) for group in spec.groups],
            shards=pb.Shards(
                tensor_parallel=spec.tensor_parallel, pipeline_parallel=spec.pipeline_parallel
            ),
        )

    def open_request(self) -> pb.OpenNamespaceRequest:
        request = pb.OpenNamespaceRequest(expected_generation=self._newest_generation())
        request.MergeFrom(self._request)
        return request

    def note_failed_open(self) -> None:
        self._tried = True

    def _newest_generation(self) -> int | None:
        """The newest generation that this worker's KV can belong to; None for any.

        A generation is the Unix time of an invalidation. So if no daemon has answered yet, the time
        at which this object was made stands in: a later invalidation must refuse it.
        """
        if self.generation is not None:
            return self.generation
        if self._tried:
            return int(self._created) - 1
        return int(self._created) if time.time() - self._created > _FRESH_SECONDS else None

    def chain(self, keys: Sequence[bytes]) -> pb.Chain:
        sizes = set(map(len, keys)) or {1}
        if len(sizes) > 1 or not 1 <= min(sizes) <= 64:
            raise ValueError(f"keys have {sorted(sizes)} bytes; all need one size, from 1 to 64")
        return pb.Chain(
            namespace_id=self.id,
            keys=b"".join(keys),
            key_bytes=sizes.pop(),
            generation=self.generation,
        )


def _check_range(name: str, value: int, least: int, most: int) -> None:
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; it must be {least} to {most}")
