"""How a device region's bytes travel; docs/using/gpu.md compares the paths."""

import enum
from typing import NamedTuple


class GpuPath(str, enum.Enum):
    DIRECT = "direct"
    """The daemon copies to and from the blocks."""
    STAGED = "staged"
    """The daemon copies to and from an area on the GPU, and the client does the rest."""
    HOST = "host"
    """The same, with an area in pinned host memory."""


class Route(NamedTuple):
    path: GpuPath
    reason: str
    """Why the path is not the direct one; empty if it is."""
