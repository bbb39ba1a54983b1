"""The Python client of kvtier, a node-local KV cache for LLM inference."""

from kvtier._cuda.driver import gpu_uuid
from kvtier._cuda.vmm import DeviceMemory
from kvtier.client import Client
from kvtier.errors import CacheError, Code
from kvtier.keys import TOKEN_HASH_SCHEME, Media, hash_tokens
from kvtier.layout import Layout, Plane, Range, Stride
from kvtier.leases import Lease, LeaseToken
from kvtier.load import PendingLoad
from kvtier.memory import SharedMemory, shared_array, shared_tensor
from kvtier.namespace import Group, HitRule, Namespace, NamespaceSpec
from kvtier.publish import PendingPublish
from kvtier.regions import Placement, Region
from kvtier.report import Hint, RequestReport
from kvtier.results import (
    Decline,
    Hit,
    LoadResult,
    Miss,
    MissReason,
    Outcome,
    PublishResult,
    Reset,
    Shortfall,
    Tier,
    TierRun,
)
from kvtier.routes import GpuPath, Route
from kvtier.segments import Segment
from kvtier.views import View, ViewedSegment
from kvtier.watch import Watch, WatchedPosition, WatchUpdate

__all__ = [
    "TOKEN_HASH_SCHEME",
    "CacheError",
    "Client",
    "Code",
    "Decline",
    "DeviceMemory",
    "GpuPath",
    "Group",
    "Hint",
    "Hit",
    "HitRule",
    "Layout",
    "Lease",
    "LeaseToken",
    "LoadResult",
    "Media",
    "Miss",
    "MissReason",
    "Namespace",
    "NamespaceSpec",
    "Outcome",
    "PendingLoad",
    "PendingPublish",
    "Placement",
    "Plane",
    "PublishResult",
    "Range",
    "Region",
    "RequestReport",
    "Reset",
    "Route",
    "Segment",
    "SharedMemory",
    "Shortfall",
    "Stride",
    "Tier",
    "TierRun",
    "View",
    "ViewedSegment",
    "Watch",
    "WatchUpdate",
    "WatchedPosition",
    "gpu_uuid",
    "hash_tokens",
    "shared_array",
    "shared_tensor",
]
