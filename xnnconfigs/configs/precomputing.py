"""Work on constants that would run on fallback kernels: masks, index tables, position biases."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import randn
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.configs.dtypes import is_float
from xnnconfigs.configs.folding import fill_value

aten = torch.ops.aten
_LEAST_BUDGET = 2**22
_SHARE_OF_WEIGHTS = 0.1
_MOST_ELEMENTS = 2**24  # Of a tensor on the way to a result.
_READ_ONLY_A_SHAPE = (
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)


def contents(graph: GraphEditor, node: object) -> torch.Tensor | None:
    """The value of a tensor that depends on constants and fixed shapes alone."""
    if not isinstance(node, Node) or not fx.dtype(node):
        return None
    if (stored := graph.value(node)) is not None:
        return stored
    return _computed(graph, node) if _is_constant(graph, node) else None


def _is_constant(graph: GraphEditor, node: Node) -> bool:
    known: dict[Node, bool] = graph.once("constant", dict)
    if not known:  # In the graph's order, since a recursion would be as deep as the model.
        for each in node.graph.nodes:
            known[each] = _follows_from(graph, each, known)
    if node not in known:
        known[node] = _follows_from(graph, node, known)
    return known[node]


def _follows_from(graph: GraphEditor, node: Node, known: dict[Node, bool]) -> bool:
    if graph.value(node) is not None:
        return True
    is_call = fx.is_pure(node) or fx.op(node) is operator.getitem
    if not is_call or fx.is_quantization(node) or fx.op(node) is aten.as_strided.default:
        return False
    results = fx.tensors(node)
    if not results or not all(isinstance(size, int) for t in results for size in t.shape):
        return False
    if any(tensor.numel() > _MOST_ELEMENTS for tensor in results):
        return False
    return all(known.get(n) or graph.value(n) is not None for n in _read_by(node))


def _read_by(node: Node) -> list[Node]:
    return node.all_input_nodes[fx.op(node) in _READ_ONLY_A_SHAPE :]


def _computed(graph: GraphEditor, node: Node) -> torch.Tensor:
    def operand(source: Node) -> torch.Tensor:
        if source not in _read_by(node):
            rank = len(fx.shape(source))
            is_like = "size" not in fx.arguments(node)
            return torch.empty(fx.shape(node) if is_like else [1] * rank, dtype=fx.dtype(source))
        stored = graph.value(source)
        return _computed(graph, source) if stored is None else stored

    def compute() -> torch.Tensor:
        args, kwargs = map_arg((node.args, node.kwargs), operand)
        return fx.op(node)(*args, **kwargs)

    return graph.once(("contents", node), compute)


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
        sources = _read_by(node)
        tensors = [near for near in (node, *sources) if fx.dtype(near)]
        return not all(map(is_float, tensors)) or any(_needs_a_fallback(graph, n) for n in sources)

    return graph.once(("fallback", node), look)


@rewrite()
def index_folding(graph: GraphEditor, node: Node) -> Node | None:
    """Stores what indices and masks make of constants, such as a window's position bias.

    All results together may take 4 MiB, or a tenth of the weights if that is more.
    """
    if _is_constant(graph, node):
        return None  # Only what the rest of the program reads is stored.
    folded = [_fold(graph, operand) for operand in node.all_input_nodes]
    return node if any(folded) else None


def _fold(graph: GraphEditor, node: Node) -> bool:
    """Stores the node, or else what it can of its operands."""
    if not _is_constant(graph, node) or not _needs_a_fallback(graph, node):
        return False
    budget = graph.once("budget", lambda: _Budget.of(graph, node))
    if _is_worth_storing(graph, node) and fx.tensors(node)[0].nbytes <= budget.left:
        budget.left -= fx.tensors(node)[0].nbytes
        graph.replace(node, graph.constant(_computed(graph, node), like=node))
        return True
    folded = [graph.once(("folded", n), partial(_fold, graph, n)) for n in _read_by(node)]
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
        ("bytes", node), lambda: any(_unpacks_a_weight(graph, n) for n in _read_by(node))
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
