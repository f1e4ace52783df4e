"""Ops that would cut a delegate for the sake of a dynamic size."""

from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.configs.samples import batch_and_length
from xnnconfigs.core.dtypes import FLOATS

aten = torch.ops.aten


@rewrite(aten.expand.default, phase="clean-up")
def dynamic_expand(graph: GraphEditor, node: Node) -> Node | None:
    """Turns an expand to a dynamic size into a product with a row of ones from a fallback kernel.

    x.expand(n, -1)  ->  x * ones(n, 1)
    """
    x, sizes = fx.arguments(node)["self"], fx.arguments(node)["size"]
    if fx.dtype(node) not in FLOATS or x.op == "placeholder":
        return None
    old = (*[1] * (len(sizes) - len(fx.shape(x))), *fx.shape(x))
    grown = [new if had == 1 and new != -1 else 1 for had, new in zip(old, sizes, strict=True)]
    if not any(isinstance(size, Node) for size in grown):
        return None
    ones = graph.call(aten.full.default, grown, 1, dtype=fx.dtype(x))
    return graph.call(aten.mul.Tensor, x, ones)


@rewrite(aten.sym_size.int, phase="clean-up")
def early_sizes(graph: GraphEditor, node: Node) -> Node | None:
    """Reads a size from the first tensor that has it. Asking a later one would cut the delegate.

    linear(x).shape[0]  ->  x.shape[0]
    """
    tensor, dim = fx.arguments(node).values()
    size = graph.size(tensor, dim)
    return size if isinstance(size, Node) and size.args != node.args else None


# Cases.


@dynamic_expand.cases
def _dynamic_expand() -> Iterator[Case]:
    def pooled(x: torch.Tensor) -> torch.Tensor:
        return torch.cat([x, x.mean(1, True).expand(-1, x.shape[1], -1)], -1).sin()

    yield Case(pooled, **batch_and_length(4))


@early_sizes.cases
def _early_sizes() -> Iterator[Case]:
    def late(x: torch.Tensor, keep: torch.Tensor) -> torch.Tensor:
        rows = x[keep.nonzero()[:, 0]].sin()
        return rows.view(rows.shape[0], 2, 2).cos()

    yield Case(late, (randn(6, 4), torch.arange(6) < 3), traps=False)
