"""The settings that a user passes through an engine's JSON flag."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

_LONGEST_TIMEOUT_SECONDS = 300  # A lease must outlast it, and lasts 10 minutes at most.


@dataclass(frozen=True, kw_only=True)
class Settings:
    runtime_dir: str = ""
    weights: str = ""
    tenant: str = ""
    lookup_timeout: float = 2
    transfer_timeout: float = 30

    def __post_init__(self) -> None:
        for name in ("runtime_dir", "weights", "tenant"):
            if not isinstance(value := getattr(self, name), str):
                raise ValueError(f"kvtier's {name} is {value!r}; pass a string")
        for name in ("lookup_timeout", "transfer_timeout"):
            value = getattr(self, name)
            if type(value) not in (int, float) or not 0 < value <= _LONGEST_TIMEOUT_SECONDS:
                raise ValueError(
                    f"kvtier's {name} is {value!r}; pass seconds, above 0 and at most "
                    f"{_LONGEST_TIMEOUT_SECONDS}"
                )

    @classmethod
    def check_names(cls, given: Mapping[str, object]) -> None:
        known = [field.name for field in fields(cls)]
        for name in given:
            if name not in known:
                raise ValueError(f"kvtier has no setting {name!r}; use {', '.join(known)}")
