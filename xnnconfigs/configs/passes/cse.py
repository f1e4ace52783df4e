"""Common subexpression elimination."""

import operator
from collections.abc import Hashable, Iterator
from functools import partial

import torch
from torch import randn
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, fx, graph_pass
from xnnconfigs.analysis.constants import value_of
from xnnconfigs.analysis.dtypes import are_alike
from xnnconfigs.analysis.graph import is_result
from xnnconfigs.core.config import NodeRewrite

aten = torch.ops.aten
_READ_TABLES = (aten.slice.Tensor, aten.narrow.default, aten.index.Tensor)


@graph_pass(phase="simplify")
def shared_work(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Eliminates common subexpressions, such as the masks that each layer computes anew.

    f(x), f(x)  ->  y = f(x), used twice
    """
    return partial(_first_alike, graph, {}, [])


def _first_alike(
    graph: GraphEditor, calls: dict[Hashable, Node], tables: list[Node], node: Node
) -> Node | None:
    on_sizes = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool)
    if not (fx.is_pure(node) or (on_sizes and fx.op(node) is not operator.getitem)):
        return None
    if fx.is_quantization(node) or is_result(node):
        return None
    args = node.args
    is_position = fx.dtype(node) in (torch.int64, torch.int32) and not fx.shape(node)
    if fx.op(node) is aten.copy.default and is_position and are_alike(node, args[1]):
        return node.all_input_nodes[-1]  # Each layer may keep a copy of one position.
    if fx.op(node) in _READ_TABLES and graph.value(args[0]) is not None:
        args = (_first_equal(graph, tables, node.all_input_nodes[0]), *args[1:])
    first = calls.setdefault((node.target, repr(args), repr(node.kwargs)), node)
    return None if first is node else first


def _first_equal(graph: GraphEditor, tables: list[Node], table: Node) -> Node:
    """Layers often hold copies of one mask or position table."""
    tables.append(table)
    alike = (other for other in tables if are_alike(other, table))
    return next(n for n in alike if n is table or _bits(graph, n).equal(_bits(graph, table)))


def _bits(graph: GraphEditor, table: Node) -> torch.Tensor:
    """0.0 equals -0.0, but their reciprocals differ."""
    return value_of(graph, table).contiguous().flatten().view(torch.uint8)


# Cases.


@shared_work.cases
def _shared_work() -> Iterator[Case]:
    yield Case(lambda x: x.cumsum(1).sin() + x.cumsum(1), randn(3, 4), may_stay=["cumsum"])
