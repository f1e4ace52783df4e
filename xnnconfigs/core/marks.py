"""Notes that one stage leaves on a node for a later one.

They live in `meta["custom"]`, which every trace hands on, also to the ops that a node
decomposes into. A program can be saved with them, so they hold plain data.
"""

from dataclasses import dataclass
from typing import Generic, TypeVar

from torch.fx import Node

T = TypeVar("T")


@dataclass(frozen=True)
class Mark(Generic[T]):
    key: str

    def of(self, node: Node) -> T | None:
        return (node.meta.get("custom") or {}).get(self.key)

    def put(self, node: Node, value: T) -> None:
        # A new dict, since copies of a node share the old one.
        node.meta["custom"] = {**(node.meta.get("custom") or {}), self.key: value}


BOUNDED_INPUT = Mark[bool]("xnnconfigs.bounded_input")
"""The task promises that this input holds a processor's pixels, so no value of it is huge."""
CONTENTS = Mark[list[float]]("xnnconfigs.contents")
"""A small constant's elements. ExecuTorch shows a partitioner fake weights."""
DENIED = Mark[dict[str, str]]("xnnconfigs.denied")
"""Why a node was refused before it was decomposed."""
EXTERNAL_FILE = Mark[str]("delegate_constant_tag")
"""The .ptd file that ExecuTorch's tagging passes chose for a constant."""
OUR_FILE = "xnnconfigs-weights"
"""The .ptd file of `--weights`. Each constant in it is named by its contents."""
FIXED_DRAW = Mark[bool]("xnnconfigs.fixed_draw")
"""The check has made the result of this random draw irrelevant, so that it can compare the rest."""
IN_PLACE = Mark[bool]("xnnconfigs.in_place")
"""The in-place kernel takes this index_put."""
PREPARED = Mark[bool]("xnnconfigs.prepared")
"""A partitioner whose options need rewrites has prepared the program that this node is in."""
READ_WHOLE = Mark[str]("xnnconfigs.read_whole")
"""Why attention reads all of this cache."""
RESERVED = Mark[bool]("xnnconfigs.reserved")
"""A partitioner before ours takes this call, so no rewrite may hide it."""
SHARED_STATE = Mark[bool]("xnnconfigs.shared_state")
"""One method writes this buffer, and another only reads it."""
SHARED_FILTER = Mark[bool]("xnnconfigs.shared_filter")
"""Another method reads this convolution's weight too."""
SIZE_NAMES = Mark[list[str]]("xnnconfigs.sizes")
"""The first names of the data-dependent sizes that a node makes. Each trace renames them."""
STARTS_AT_ZERO = Mark[bool]("xnnconfigs.starts_at_zero")
"""A written buffer holds only zeros at first, so the file need not store it."""
