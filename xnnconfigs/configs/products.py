"""Linear layers and matrix products."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, fx, lowering, rewrite
from xnnconfigs.configs.quantization.linears import linear_of

aten = torch.ops.aten


@lowering(aten.linear.default, aten.addmm.default, keeps_half=True)
def linear(b: Builder, *operands: Any, beta: float = 1, alpha: float = 1) -> Value:
    """linear and addmm, with constant or computed weights."""
    if b.op is aten.linear.default:
        return b.linear(*operands)
    bias, x, weight = operands
    if alpha == beta == 1:
        return b.linear(x, b.transpose(weight, 0, 1), bias)
    product = x @ weight * alpha
    if beta == 0:  # The bias is then ignored, NaN included.
        return product
    return product + bias * beta


@lowering(aten.matmul.default, aten.mm.default, aten.bmm.default)
def matmul(b: Builder, x: Value, y: Value) -> Value:
    """matmul, mm and bmm, with broadcasting. Any side may be empty."""
    return x @ y


@rewrite(aten.reshape.default)
def flattened_linear(graph: GraphEditor, node: Node) -> Node | None:
    """A linear between a flattening and its undoing runs on the axes as they were."""
    product = node.all_input_nodes[0]
    is_linear = fx.op(product) in (aten.linear.default, aten.addmm.default)
    linear = linear_of(product) if is_linear else None
    if not linear:
        return None
    flat, bias, weight = linear.x, linear.bias, linear.weight
    if fx.op(flat) is not aten.reshape.default or len(product.users) > 1:
        return None
    x, rows, outputs = flat.all_input_nodes[0], fx.shape(node)[:-1], fx.shape(product)[-1:]
    if fx.shape(x) != (*rows, fx.shape(flat)[-1]) or fx.shape(node)[-1:] != outputs:
        return None
    if bias and fx.shape(bias) != outputs:
        return None
    if not linear.has_outputs_first:
        weight = graph.call(aten.t.default, weight)
    return graph.call(aten.linear.default, x, weight, bias)


# Cases.


@linear.cases
def _linear() -> Iterator[Case]:
    yield Case(nn.Linear(5, 7), randn(2, 3, 4, 5), nodes={"FullyConnected": 1})
    yield Case(nn.Linear(5, 7), randn(5), traps=False)
    yield Case(F.linear, (randn(3, 5), randn(7, 5), randn(7)))
    yield Case(
        lambda x, w, c: c.addmm(x, w, beta=0.5, alpha=2), (randn(3, 5), randn(5, 7), randn(7))
    )


@matmul.cases
def _matmul() -> Iterator[Case]:
    yield Case(lambda x: x @ x.mT, randn(2, 3, 4, 5), nodes={"StaticTranspose": 0})
    yield Case(lambda x: x.permute(1, 2, 0) @ x.permute(1, 2, 0), randn(4, 4, 4), traps=False)
    yield Case(torch.matmul, (randn(2, 1, 4, 5), randn(3, 5, 2)))
    yield Case(lambda x, y: (x.T @ x) @ y, (randn(3, 5), randn(5)))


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
