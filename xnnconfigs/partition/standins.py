"""Ordinary dynamic sizes that stand in for data-dependent ones.

Upstream configs refuse a data-dependent size, and upstream passes branch on it. The runtime
treats both kinds alike.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from xnnconfigs import fx
from xnnconfigs._private import ConstantSource, FakeTensorMode, tree_map_only
from xnnconfigs.sizes import LARGEST, Ranges, data_symbols, is_dynamic, size_of


class StandIns:
    def __init__(self) -> None:
        self._sizes: dict[Any, torch.SymInt] = {}

    @cached_property
    def mode(self) -> Any:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def tensor(self, like: torch.Tensor, ranges: Ranges) -> torch.Tensor:
        """A contiguous fake tensor."""
        shape = [self._size(size, ranges) for size in like.shape]
        with self.mode:
            return torch.empty(shape, dtype=like.dtype)

    def _size(self, original: Any, ranges: Ranges) -> Any:
        size = size_of(original)
        if is_dynamic(size) and size not in self._sizes:
            upper = ranges.upper(size)
            hint = max(2, (original.node.hint or 2) if upper == LARGEST else upper)
            environment, source = self.mode.shape_env, ConstantSource(f"size{len(self._sizes)}")
            symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._sizes[size] = environment.create_symintnode(symbol, hint=hint)
        return self._sizes.get(size, size)


@contextmanager
def standing_in(nodes: Iterable[Node]) -> Iterator[None]:
    stand_ins = StandIns()
    originals: dict[Node, Any] = {
        node: node.meta["val"]
        for node in nodes
        if data_symbols(size_of(size) for t in fx.tensors(node) for size in t.shape)
    }
    ranges = {node: fx.ranges(node) for node in originals}
    for node, fakes in originals.items():
        node.meta["val"] = tree_map_only(
            torch.Tensor, partial(stand_ins.tensor, ranges=ranges[node]), fakes
        )
    try:
        yield
    finally:
        for node, fakes in originals.items():
            node.meta["val"] = fakes
