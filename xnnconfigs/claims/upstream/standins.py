"""Ordinary dynamic sizes that stand in for data-dependent ones.

Upstream configs refuse a data-dependent size, and upstream passes branch on it. The runtime
treats both kinds alike.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from xnnconfigs import fx
from xnnconfigs.compat.names import ConstantSource, FakeTensorMode, tree_map_only
from xnnconfigs.core.sizes import LARGEST, Ranges, Size, data_symbols, is_dynamic, size_of


class StandIns:
    def __init__(self) -> None:
        self._sizes: dict[Size, torch.SymInt] = {}

    @cached_property
    def mode(self) -> FakeTensorMode:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def tensor(self, like: torch.Tensor, ranges: Ranges) -> torch.Tensor:
        """A contiguous fake tensor."""
        shape = [self._size(size, ranges) for size in like.shape]
        with self.mode:
            return torch.empty(shape, dtype=like.dtype)

    def _size(self, original: int | torch.SymInt, ranges: Ranges) -> int | torch.SymInt:
        size = size_of(original)
        if not is_dynamic(size):
            return size
        if size not in self._sizes:
            hint = ranges.upper(size)
            if hint == LARGEST:
                hint = original.node.hint or 2  # type: ignore[union-attr, assignment]
            hint = max(hint, 2)
            environment, source = self.mode.shape_env, ConstantSource(f"size{len(self._sizes)}")
            assert environment
            symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
            self._sizes[size] = environment.create_symintnode(symbol, hint=hint)  # type: ignore[assignment]
        return self._sizes[size]


@contextmanager
def standing_in(nodes: Iterable[Node]) -> Iterator[None]:
    stand_ins = StandIns()
    originals: dict[Node, object] = {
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
