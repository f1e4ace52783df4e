"""Work on tensors that hold one number throughout."""

import math
from collections.abc import Iterator

import torch
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES
from xnnconfigs.analysis.constants import called_with, fill_value
from xnnconfigs.analysis.positions import PICKS
from xnnconfigs.configs.samples import varying

aten = torch.ops.aten
_KEEP_A_FILL = (*RESHAPES, *PERMUTES, *PICKS, aten.expand.default, aten.unfold.default)


@rewrite(phase="simplify")
def fill_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Folds arithmetic on a tensor that is filled with one number, also if its size is dynamic.

    ones(b, t)[:, None] * 2  ->  full([b, 1, t], 2)
    """
    if not fx.dtype(node) or not fx.is_pure(node) or "unbacked_bindings" in node.meta:
        return None
    number = _fill_of_result(graph, node)
    if number is None or number.is_complex():
        return None
    sizes = graph.sizes(node)
    if None in sizes:
        return None
    return graph.call(aten.full.default, sizes, number.item(), dtype=fx.dtype(node))


def _fill_of_result(graph: GraphEditor, node: Node) -> torch.Tensor | None:
    tensors = [n for n in node.all_input_nodes if fx.dtype(n)]
    number = fill_value(graph, tensors[0]) if tensors else None
    if number is None or fx.op(node) in _KEEP_A_FILL:
        return number
    if number.is_floating_point():  # XNNPACK takes such work, and a sum of them would round.
        return None
    if named := match.call(node, aten.sum.dim_IntList):
        shape = fx.shape(named["self"])
        sizes = [shape[dim] for dim in named["dim"] or ()] if shape else []
        if not sizes or any(map(fx.is_dynamic, sizes)) or named["dtype"]:
            return None
        return number.long() * math.prod(sizes)
    if torch.Tag.pointwise not in fx.op(node).tags:
        return None
    known = {}
    for operand in node.all_input_nodes:
        if (value := fill_value(graph, operand)) is None:
            return None
        # A tensor with axes decides the result's dtype over one without.
        known[operand] = value.reshape([1] * len(fx.shape(operand)))
    return called_with(node, known.__getitem__)


# Cases.


@fill_folding.cases
def _fill_folding() -> Iterator[Case]:
    def patch_mask(x: torch.Tensor) -> torch.Tensor:
        seen = torch.ones(x.shape[0], 8, dtype=torch.bool).unfold(1, 2, 2).sum(-1)
        return x * (seen > 1) + seen

    yield Case(patch_mask, **varying((3, 4), (9, 4), (2, 4), from_zero=True))
