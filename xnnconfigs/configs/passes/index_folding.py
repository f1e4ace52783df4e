"""Work on constants that would run on fallback kernels: masks, index tables, position biases."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.constants import computed, fill_value, is_constant, read_by
from xnnconfigs.analysis.dtypes import is_float

aten = torch.ops.aten
_LEAST_BUDGET = 2**22
_SHARE_OF_WEIGHTS = 0.1


@dataclass
class _Budget:
    """The bytes by which the file may still grow."""

    left: float

    @classmethod
    def of(cls, graph: GraphEditor, node: Node) -> "_Budget":
        weights = (graph.value(n) for n in node.graph.find_nodes(op="placeholder"))
        stored = sum(weight.nbytes for weight in weights if weight is not None)
        return cls(max(_LEAST_BUDGET, _SHARE_OF_WEIGHTS * stored))


def _needs_a_fallback(graph: GraphEditor, node: Node) -> bool:
    """Whether it, or a call behind it, works on indices or booleans."""
    if graph.value(node) is not None:
        return False

    def look() -> bool:
        sources = read_by(node)
        tensors = [near for near in (node, *sources) if fx.dtype(near)]
        return not all(map(is_float, tensors)) or any(_needs_a_fallback(graph, n) for n in sources)

    return graph.once(("fallback", node), look)


@rewrite()
def index_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Stores what indices and masks make of constants, such as a window's position bias.

    All results together may take 4 MiB, or a tenth of the weights if that is more.
    """
    if is_constant(graph, node):
        return None  # Only what the rest of the program reads is stored.
    folded = [_fold(graph, operand) for operand in node.all_input_nodes]
    return node if any(folded) else None


def _fold(graph: GraphEditor, node: Node) -> bool:
    """Stores the node, or else what it can of its operands."""
    if not is_constant(graph, node) or not _needs_a_fallback(graph, node):
        return False
    budget = graph.once("budget", lambda: _Budget.of(graph, node))
    if _is_worth_storing(graph, node) and fx.tensors(node)[0].nbytes <= budget.left:
        budget.left -= fx.tensors(node)[0].nbytes
        graph.replace(node, graph.constant(computed(graph, node), like=node))
        return True
    folded = [graph.once(("folded", n), partial(_fold, graph, n)) for n in read_by(node)]
    return any(folded)


def _is_worth_storing(graph: GraphEditor, node: Node) -> bool:
    if not fx.dtype(node) or not fx.tensors(node)[0].numel():
        return False
    if fx.op(node) is aten.expand.default or fill_value(graph, node) is not None:
        return False
    is_result = any(user.op == "output" for user in node.users)
    return not is_result and not _unpacks_a_weight(graph, node)


def _unpacks_a_weight(graph: GraphEditor, node: Node) -> bool:
    """Whether it is made of bytes, which the file should keep as small as they are."""
    if fx.dtype(node) in (torch.int8, torch.uint8):
        return True
    return graph.once(
        ("bytes", node), lambda: any(_unpacks_a_weight(graph, n) for n in read_by(node))
    )


# Cases.


@index_folding.cases
def _index_folding() -> Iterator[Case]:
    table, places = randn(50, 4), torch.randint(50, (40, 40))

    def windowed(x: torch.Tensor) -> torch.Tensor:
        regions = x.new_zeros(40)
        regions[25:] = 1
        gaps = regions[:, None] - regions
        return (x + table[places].permute(2, 0, 1) + gaps.masked_fill(gaps != 0, -100)).softmax(-1)

    yield Case(windowed, randn(2, 4, 40, 40), nodes={"StaticTranspose": 0, "Subtract": 0})
