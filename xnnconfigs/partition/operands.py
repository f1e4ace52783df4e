"""Turns a node's arguments into builder values, the same way in a dry run and for real."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Tensor, WeightScales
from xnnconfigs.constants import grows, has_fixed_size
from xnnconfigs.partition.quantized import DynamicLinear, dynamic_linear
from xnnconfigs.sizes import size_of

SHARED = "xnnconfigs.shared"


class Operands:
    """With `computed`, constants hold data, and other values come from it. Else it is a dry run."""

    def __init__(
        self,
        constants: Mapping[Node, torch.Tensor],
        is_folded: Callable[[Node], bool] | None = None,
        computed: Mapping[Node, Value] | None = None,
    ) -> None:
        self._constants, self._computed = constants, computed
        self.is_folded = is_folded or self._can_fold
        self._tensors: dict[Node, Tensor] = {}

    def is_constant(self, node: Node) -> bool:
        return node in self._constants or self.is_folded(node)

    def absorbed(self, node: Node) -> list[Node]:
        """The calls that vanish into this node's lowering."""
        linear = dynamic_linear(node, self.is_constant)
        found = list(linear.nodes) if linear else []
        pending = [node, *found]
        while pending:
            folded = [n for n in pending.pop().all_input_nodes if self.is_folded(n)]
            found += folded
            pending += folded
        return found

    def of(self, builder: Builder, node: Node) -> dict[str, Any]:
        special = {}
        if linear := dynamic_linear(node, self.is_constant):
            special = dict(zip(linear.nodes[-2:], self._quantized(builder, linear), strict=True))
        return {
            name: map_arg(argument, lambda n: special.get(n) or self.value(builder, n))
            for name, argument in fx.arguments(node).items()
        }

    def value(self, builder: Builder, node: Node) -> Any:
        fake = node.meta.get("val")
        if not isinstance(fake, torch.Tensor):
            return size_of(fake)
        if self._computed is not None and not self.is_constant(node):
            return self._computed[node]
        if node not in self._tensors:
            tensor = self._tensors[node] = Tensor(fx.shape(node), fake.dtype)
            if self.is_constant(node):
                tensor.is_constant, tensor.data = True, self._data(node)
                sources = self._sources(node)
                tensor.shared = any(source.meta.get(SHARED) for source in sources)
                files = (fx.external_file(source) for source in sources)
                tensor.external_file = next(filter(None, files), None)
        return builder._value(self._tensors[node])

    def _can_fold(self, node: Node) -> bool:
        """A node with several users cannot join them all, so it stays a node."""
        return (
            len(node.users) == 1
            and fx.is_pure(node)
            and not fx.is_quantization(node)
            and isinstance(node.meta.get("val"), torch.Tensor)
            and has_fixed_size(node)
            and all(map(self.is_constant, node.all_input_nodes))
            and not grows(node, node.all_input_nodes)
        )

    def _sources(self, node: Node) -> list[Node]:
        return [node, *(s for earlier in node.all_input_nodes for s in self._sources(earlier))]

    def _data(self, node: Node) -> torch.Tensor | None:
        if self._computed is None:
            return None
        if node in self._constants:
            return self._constants[node]
        args, kwargs = map_arg((node.args, node.kwargs), self._data)
        return node.target(*args, **kwargs)  # type: ignore[operator]

    def _quantized(self, builder: Builder, linear: DynamicLinear) -> tuple[Value, Value]:
        rows, weight = self.value(builder, linear.source), self.value(builder, linear.weight)
        zero_points = self._data(linear.zero_points) if linear.zero_points else None
        if zero_points is not None and zero_points.any():
            # XNNPACK's weights are symmetric, and would drop these offsets without a word.
            data = self._data(linear.nodes[-1])
            assert data is not None
            return rows, builder.constant(data, rows.dtype)
        scales = WeightScales(self._data(linear.scales), linear.bits, linear.group_size)
        packed = replace(weight._tensor, dtype=rows.dtype, weight_scales=scales)
        packed.external_file = packed.external_file or fx.external_file(linear.nodes[-1])
        return replace(rows, _quantize_rows=True), builder._value(packed)
