"""Gives a region fake tensors of its own, since a size's symbol may be bound outside it."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, compute_unbacked_bindings
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.strides import is_channels_last
from xnnconfigs.compat.names import (
    ConstantSource,
    FakeTensorMode,
    ValueRanges,
    enable_python_dispatcher,
    int_oo,
)
from xnnconfigs.core.sizes import LARGEST, LEAST_BOUND, Ranges, Size, data_symbols, size_of

_USUAL_SIZE = 7


class CannotCut(Exception):
    """Says why a program's control flow must stay as it is."""


def ranges_of(size: int | torch.SymInt, declared: Mapping[Size, ValueRanges]) -> Ranges:
    environment = size.node.shape_env if isinstance(size, torch.SymInt) else None
    return Ranges({**(environment.var_to_range if environment else {}), **declared})


def bound_by_both_sides(cond: Node, sides: list[Graph], declared: dict[Size, ValueRanges]) -> None:
    """Where the sides of a branch give different sizes, torch makes a symbol with no bound."""
    for result, *made in zip(cond.meta["val"], *map(fx.results, sides), strict=True):
        for dim, size in enumerate(getattr(result, "shape", ())):
            if size_of(size) in cond.meta.get("unbacked_bindings", ()):
                own = [side.meta["val"].shape[dim] for side in made]
                most = max(ranges_of(each, declared).upper(size_of(each)) for each in own)
                known = ranges_of(size, declared).upper(size_of(size))
                declared[size_of(size)] = ValueRanges(0, min(most, known))


class FreshSizes:
    """Each dynamic size of a region's inputs becomes a symbol with the same range."""

    def __init__(self, declared: Mapping[Size, ValueRanges]) -> None:
        self._declared = declared
        self._environment = ShapeEnv(tracked_fakes=[], trace_asserts=True)
        self._mode = FakeTensorMode(
            shape_env=self._environment, allow_non_fake_inputs=True, export=True
        )
        self._sizes: dict[Size, torch.SymInt] = {}
        self.ranges: dict[sympy.Symbol, ValueRanges] = {}

    def like(self, source: Node, keeps_layout: bool) -> Any:
        """Returns the value of an input that receives this node's."""
        value = source.meta.get("val")
        if isinstance(value, torch.SymInt):
            return self._size(value, source)
        if not isinstance(value, torch.Tensor):
            return value
        is_last = keeps_layout and is_channels_last(source)
        layout = torch.channels_last if is_last else torch.contiguous_format
        shape = [self._size(size, source) for size in value.shape]
        with self._mode:
            return torch.empty(shape, dtype=value.dtype, memory_format=layout)

    def stored(self, data: torch.Tensor) -> torch.Tensor:
        with self._mode:
            return torch.empty_strided(data.shape, data.stride(), dtype=data.dtype)

    def scalar(self, dtype: torch.dtype) -> torch.Tensor:
        with self._mode:
            return torch.empty((), dtype=dtype)

    def infer(self, node: Node, owner: GraphModule) -> None:
        def value(operand: Node) -> Any:
            is_body = operand.op == "get_attr"
            return getattr(owner, str(operand.target)) if is_body else operand.meta["val"]

        args, kwargs = map_arg((node.args, node.kwargs), value)
        with self._mode, enable_python_dispatcher():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        node.meta.pop("unbacked_bindings", None)
        if bindings := compute_unbacked_bindings(self._environment, node.meta["val"]):
            node.meta["unbacked_bindings"] = bindings

    def _size(self, original: int | torch.SymInt, holder: Node) -> int | torch.SymInt:
        size = size_of(original)
        if not fx.is_dynamic(size):
            return size
        if size not in self._sizes:
            assert isinstance(original, torch.SymInt)
            ranges = ranges_of(original, self._declared)
            least, most = max(ranges.lower(size), 0), max(ranges.upper(size), LEAST_BOUND)
            if most == LARGEST and data_symbols([size]):
                name = fx.origin(holder, data_symbols([size])[0])[0]
                raise CannotCut(f"the size {name} depends on the data, and has no upper bound")
            example = original.node.hint or min(_USUAL_SIZE + len(self._sizes), most)
            self._sizes[size] = self._symbol(max(int(example), least, 2), least, most)
        return self._sizes[size]

    def _symbol(self, example: int, least: int, most: int) -> Any:
        source, upper = (
            ConstantSource(f"size{len(self._sizes)}"),
            int_oo if most == LARGEST else most,
        )
        symbol = self._environment.create_symbol(example, source, DimDynamic.DYNAMIC)
        assert isinstance(symbol, sympy.Symbol)
        # As in torch.export, the trace takes it to be at least 2, and the declared range differs.
        self._environment.var_to_range[symbol] = ValueRanges(max(least, 2), upper)
        self.ranges[symbol] = ValueRanges(least, upper)
        return self._environment.create_symintnode(symbol, hint=example)
