"""Linear layers and matrix products."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Builder, GraphEditor, Value, fx, lowering, rewrite
from xnnconfigs.testing import Case

aten = torch.ops.aten


@lowering(aten.linear.default, aten.addmm.default, keeps_half=True)
def linear(b: Builder, *operands: Any, beta: float = 1, alpha: float = 1) -> Value:
    """linear and addmm, with constant or computed weights."""
    if b.op is aten.linear.default:
        return b.linear(*operands)
    bias, x, weight = operands
    if alpha == beta == 1:
        return b.linear(x, b.transpose(weight, 0, 1), bias)
    return x @ weight * alpha + bias * beta if beta else x @ weight * alpha


@linear.cases
def _linear() -> Iterator[Case]:
    yield Case(nn.Linear(5, 7), randn(2, 3, 4, 5), nodes={"FullyConnected": 1})
    yield Case(nn.Linear(5, 7), randn(5), traps=False)
    yield Case(F.linear, (randn(3, 5), randn(7, 5), randn(7)))
    yield Case(
        lambda x, w, c: c.addmm(x, w, beta=0.5, alpha=2), (randn(3, 5), randn(5, 7), randn(7))
    )


@lowering(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    """matmul, mm and bmm, with broadcasting. Any side may be empty."""
    return x @ y


@matmul.cases
def _matmul() -> Iterator[Case]:
    yield Case(lambda x: x @ x.mT, randn(2, 3, 4, 5), nodes={"StaticTranspose": 0})
    yield Case(lambda x: x.permute(1, 2, 0) @ x.permute(1, 2, 0), randn(4, 4, 4), traps=False)
    yield Case(torch.matmul, (randn(2, 1, 4, 5), randn(3, 5, 2)))
    yield Case(lambda x, y: (x.T @ x) @ y, (randn(3, 5), randn(5)))


@rewrite(aten.reshape.default)
def flattened_linear(graph: GraphEditor, node: Node) -> Node | None:
    """A linear between a flattening and its undoing runs on the axes as they were."""
    product = node.all_input_nodes[0]
    if fx.op(product) not in (aten.addmm.default, aten.linear.default) or product.kwargs:
        return None
    named: Any = fx.arguments(product)
    flat, bias = named.get("mat1", named.get("input")), named.get("self", named.get("bias"))
    if fx.op(flat) is not aten.reshape.default or len(product.users) > 1:
        return None
    x = flat.args[0]
    if fx.shape(x) != (*fx.shape(node)[:-1], fx.shape(flat)[-1]) or (
        bias and len(fx.shape(bias)) > 1
    ):
        return None
    if "weight" in named:
        return graph.call(aten.linear.default, x, named["weight"], bias)
    if fx.shape(bias) != fx.shape(node)[-1:]:
        return None
    return graph.call(aten.linear.default, x, graph.call(aten.t.default, named["mat2"]), bias)


@flattened_linear.cases
def _flattened_linear() -> Iterator[Case]:
    weight, bias = randn(5, 7), randn(7)
    yield Case(
        lambda x: torch.addmm(bias, x.view(-1, 5), weight).view(*x.shape[:2], 7).sin(),
        randn(2, 3, 5),
        more=[randn(4, 9, 5)],
        dynamic={0: Dim("batch", max=4), 1: Dim("length", max=9)},
        nodes={"StaticReshape": 0},
    )
