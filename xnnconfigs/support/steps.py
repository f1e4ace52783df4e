"""What partitioning tells the serializer about each delegated node, in its `meta`."""

from dataclasses import dataclass

from xnnconfigs.core.config import Config

STEP = "xnnconfigs.step"
SHARED = "xnnconfigs.shared"
"""On a constant with several readers, of which a changed copy would add to the file."""


@dataclass(frozen=True)
class Step:
    """What a node is to the config that claimed it."""

    config: Config
    group: int  # The nodes of a group are serialized together.
    leads: bool
