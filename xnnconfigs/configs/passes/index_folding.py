"""Work on constants that would run on fallback kernels: masks, index tables, position biases."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import randn
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, fx, graph_pass
from xnnconfigs.analysis.constants import computed, fill_value, is_constant, read_by
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.analysis.graph import behind, is_result
from xnnconfigs.core.config import NodeRewrite

aten = torch.ops.aten
_LEAST_BUDGET = 2**22
_SHARE_OF_WEIGHTS = 0.1


@dataclass(frozen=True)
class _History:
    """Of a constant and the calls behind it."""

    needs_a_fallback: bool  # One of them works on indices or booleans.
    unpacks_a_weight: bool  # It is made of bytes, which the file should keep as small as they are.


@dataclass
class _FoldingState:
    """What the pass has found in one graph so far."""

    room: float  # The bytes by which the file may still grow.
    seen: set[Node] = field(default_factory=set)
    histories: dict[Node, _History] = field(default_factory=dict)


def _history(known: dict[Node, _History], node: Node) -> _History:
    for step in behind(node, lambda n: set(read_by(n)) - known.keys()):
        sources = read_by(step)
        is_float_work = all(is_float(near) for near in (step, *sources) if fx.dtype(near))
        known[step] = _History(
            (bool(fx.op(step)) and not is_float_work)
            or any(known[n].needs_a_fallback for n in sources),
            fx.dtype(step) in (torch.int8, torch.uint8)
            or any(known[n].unpacks_a_weight for n in sources),
        )
    return known[node]


@graph_pass(phase="clean-up")
def index_folding(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Computes ahead of time what constant indices and masks select, such as a position bias.

        bias[constant indices]  ->  constant

    All results together may take 4 MiB, or a tenth of the weights if that is more.
    """
    weights = (graph.value(node) for node in whole.find_nodes(op="placeholder"))
    stored = sum(weight.nbytes for weight in weights if weight is not None)
    return partial(
        _fold_operands, graph, _FoldingState(max(_LEAST_BUDGET, _SHARE_OF_WEIGHTS * stored))
    )


def _fold_operands(graph: GraphEditor, state: _FoldingState, node: Node) -> Node | None:
    if is_constant(graph, node):
        return None  # Only what the rest of the program reads is stored.
    seen, waiting, has_folded = state.seen, node.all_input_nodes[::-1], False
    while waiting:
        operand = waiting.pop()
        if operand in seen or not is_constant(graph, operand):
            continue
        seen.add(operand)
        history = _history(state.histories, operand)
        if not history.needs_a_fallback:
            continue
        is_worth_it = not history.unpacks_a_weight and _is_worth_storing(graph, operand)
        if is_worth_it and fx.tensors(operand)[0].nbytes <= state.room:
            state.room -= fx.tensors(operand)[0].nbytes
            graph.replace(operand, graph.constant(computed(graph, operand), like=operand))
            has_folded = True
        else:
            waiting += read_by(operand)[::-1]
    return node if has_folded else None


def _is_worth_storing(graph: GraphEditor, node: Node) -> bool:
    if not fx.dtype(node) or not fx.tensors(node)[0].numel():
        return False
    if fx.op(node) is aten.expand.default or fill_value(graph, node) is not None:
        return False
    return not is_result(node)


# Cases.


@index_folding.cases
def _index_folding() -> Iterator[Case]:
    table, indices = randn(50, 4), torch.randint(50, (40, 40))

    def windowed(x: torch.Tensor) -> torch.Tensor:
        regions = x.new_zeros(40)
        regions[25:] = 1
        gaps = regions[:, None] - regions
        return (x + table[indices].permute(2, 0, 1) + gaps.masked_fill(gaps != 0, -100)).softmax(-1)

    yield Case(windowed, randn(2, 4, 40, 40), nodes={"StaticTranspose": 0, "Subtract": 0})
