"""What a lowering writes its mathematics with."""

from xnnconfigs.builder.spatial import Spatial
from xnnconfigs.builder.value import Value

__all__ = ["Builder", "Value"]


class Builder(Spatial):
    """Adds XNNPACK nodes. A method that cannot do what is asked raises a Refusal.

    The host runs a lowering once to learn whether it applies, and again to serialize it.
    """
