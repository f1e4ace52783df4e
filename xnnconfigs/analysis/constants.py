"""Which tensors are known before the program runs, and what they hold."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.graph import Facts, behind

aten = torch.ops.aten
_MOST_ELEMENTS = 2**24  # Of a tensor on the way to a result.
_READ_ONLY_A_SHAPE = (
    *(aten.new_zeros.default, aten.new_ones.default, aten.new_full.default),
    *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
)


def contents(graph: Facts, node: object) -> torch.Tensor | None:
    """The value of a tensor that depends on constants and fixed shapes alone."""
    if not isinstance(node, Node) or not fx.dtype(node):
        return None
    if (stored := graph.value(node)) is not None:
        return stored
    return computed(graph, node) if is_constant(graph, node) else None


def is_constant(graph: Facts, node: Node) -> bool:
    known: dict[Node, bool] = graph.once("constant", dict)
    if not known:  # In the graph's order, since a recursion would be as deep as the model.
        for each in node.graph.nodes:
            known[each] = _follows_from(graph, each, known)
    if node not in known:
        known[node] = _follows_from(graph, node, known)
    return known[node]


def _follows_from(graph: Facts, node: Node, known: dict[Node, bool]) -> bool:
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
    return all(known.get(n) or graph.value(n) is not None for n in read_by(node))


def read_by(node: Node) -> list[Node]:
    return node.all_input_nodes[fx.op(node) in _READ_ONLY_A_SHAPE :]


def computed(graph: Facts, node: Node) -> torch.Tensor:
    """The value of a node that `is_constant`."""
    known: dict[Node, torch.Tensor] = graph.once("contents", dict)

    def is_due(source: Node) -> bool:
        return source not in known and graph.value(source) is None

    def operand(reader: Node, source: Node) -> torch.Tensor:
        if source not in read_by(reader):
            is_like = "size" not in fx.arguments(reader)
            shape = fx.shape(reader) if is_like else [1] * len(fx.shape(source))
            return torch.empty(shape, dtype=fx.dtype(source))
        stored = graph.value(source)
        return known[source] if stored is None else stored

    for step in filter(is_due, behind(node, lambda n: filter(is_due, read_by(n)))):
        known[step] = called_with(step, partial(operand, step))
    return known[node]


def called_with(node: Node, value: Callable[[Node], Any]) -> Any:
    """What the node's op gives for these values of its operands."""
    args, kwargs = map_arg((node.args, node.kwargs), value)
    return fx.op(node)(*args, **kwargs)


_FILLS = {
    **dict.fromkeys((aten.ones.default, aten.ones_like.default, aten.new_ones.default), 1),
    **dict.fromkeys((aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default), 0),
    **dict.fromkeys((aten.full.default, aten.full_like.default, aten.new_full.default)),
}


def fill_value(graph: Facts, node: Node) -> torch.Tensor | None:
    """The one number that a tensor holds throughout, if that is plain to see."""
    constant = graph.value(node)
    if constant is not None:
        return constant.reshape(()) if constant.numel() == 1 else None
    if fx.op(node) not in _FILLS:
        return None
    number = fx.arguments(node).get("fill_value", _FILLS[fx.op(node)])
    if not isinstance(number, int | float):
        return None
    return torch.full((), number, dtype=fx.dtype(node))


def scalar(graph: Facts, operand: object) -> float | None:
    """The one number that an operand is, or that a stored or filled tensor holds throughout."""
    if not isinstance(operand, Node):
        return operand if isinstance(operand, int | float) else None
    known = stored_or_filled(graph, operand)
    if known is None or not known.numel() or known.is_complex() or known.min() != known.max():
        return None
    return known.max().item()


def stored_or_filled(graph: Facts, node: Node) -> torch.Tensor | None:
    known = graph.value(node)
    return fill_value(graph, node) if known is None else known


def value_of(graph: Facts, constant: Node) -> torch.Tensor:
    """For a node that is known to be stored."""
    data = graph.value(constant)
    assert data is not None
    return data
