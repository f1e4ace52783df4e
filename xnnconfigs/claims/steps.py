"""What partitioning tells the serializer about each delegated node, in its `meta`."""

from dataclasses import dataclass

from xnnconfigs.core.config import Config

STEP = "xnnconfigs.step"
SHARED = "xnnconfigs.shared"
"""On a constant with several readers, of which a changed copy would add to the file."""
STORED = "xnnconfigs.stored"
"""The other way, on a serialized delegate's output: a Stored for each constant, by its hash."""


@dataclass(frozen=True)
class Stored:
    """A constant in the .pte."""

    debug_handle: int  # Of its first reader.
    size: int


@dataclass(frozen=True)
class Step:
    """What a node is to the config that claimed it."""

    config: Config
    group: int  # The nodes of a group are serialized together.
    leads: bool
