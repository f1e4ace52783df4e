"""Turns a node's arguments into builder values, the same way in a dry run and for real."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.graph import behind
from xnnconfigs.builder import Builder, Value
from xnnconfigs.builder.graph import Tensor
from xnnconfigs.builder.value import value_of
from xnnconfigs.claims.claim import SHARED
from xnnconfigs.core import marks
from xnnconfigs.core.dtypes import HALVES, READABLE_ELEMENTS
from xnnconfigs.core.sizes import size_of


class Operands:
    """With `computed`, constants hold data, and other values come from it. Else it is a dry run."""

    def __init__(
        self,
        constants: Mapping[Node, torch.Tensor],
        is_folded: Callable[[Node], bool],
        computed: Mapping[Node, Value] | None = None,
    ) -> None:
        self._constants, self._computed = constants, computed
        self.is_folded = is_folded
        self._tensors: dict[Node, Tensor] = {}

    def is_constant(self, node: Node) -> bool:
        return node in self._constants or self.is_folded(node)

    def absorbed(self, node: Node) -> list[Node]:
        """The calls on constants that vanish into this node's lowering."""
        return behind(node, lambda n: filter(self.is_folded, n.all_input_nodes))[:-1]

    def of(self, builder: Builder, node: Node) -> dict[str, Any]:
        return {
            name: map_arg(argument, lambda n: self.value(builder, n))
            for name, argument in fx.arguments(node).items()
        }

    def value(self, builder: Builder, node: Node) -> Any:
        """A Value, or for a node that is no tensor, its number or formula."""
        fake = node.meta.get("val")
        if not isinstance(fake, torch.Tensor):
            return size_of(fake)
        if self._computed is not None and not self.is_constant(node):
            return self._computed[node]
        if node not in self._tensors:
            self._tensors[node] = Tensor(fx.shape(node), fake.dtype)
            if self.is_constant(node):
                self._fill(self._tensors[node], node)
        return value_of(builder, self._tensors[node])

    def _fill(self, tensor: Tensor, node: Node) -> None:
        sources = behind(node, lambda n: n.all_input_nodes)
        tensor.is_constant = True
        tensor.readable = all(map(self._is_readable, sources))
        tensor.shared = any(source.meta.get(SHARED) for source in sources)
        tensor.external_file = next(filter(None, map(marks.EXTERNAL_FILE.of, sources)), None)
        if tensor.dtype == torch.float32:
            halves = (
                fx.dtype(n) for n in sources if n in self._constants and fx.dtype(n) in HALVES
            )
            tensor.widened_from = next(halves, None)
        if tensor.readable or self._computed is not None:
            tensor.data = self._last_value(sources)

    def _is_readable(self, node: Node) -> bool:
        if node in self._constants:
            return marks.CONTENTS.of(node) is not None
        return node.meta["val"].numel() <= READABLE_ELEMENTS

    def _last_value(self, steps: list[Node]) -> torch.Tensor:
        values: dict[Node, torch.Tensor] = {}
        for step in steps:
            if step in self._constants:
                values[step] = self._data(step)
            else:
                args, kwargs = map_arg((step.args, step.kwargs), values.__getitem__)
                values[step] = step.target(*args, **kwargs)  # type: ignore[operator]
        return values[steps[-1]]

    def _data(self, node: Node) -> torch.Tensor:
        if self._computed is not None:
            return self._constants[node]
        return torch.tensor(marks.CONTENTS.of(node), dtype=fx.dtype(node)).reshape(fx.shape(node))
