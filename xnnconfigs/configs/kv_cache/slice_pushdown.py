"""Computes some positions of a tensor from the same positions of its operands.

So a mask, or a cache that is dequantized as it is read, costs by what attention can see.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import GraphEditor, fx
from xnnconfigs.analysis.axes import RESHAPES, has_axis, sources_of_axis
from xnnconfigs.analysis.constants import fill_value
from xnnconfigs.analysis.positions import first_column
from xnnconfigs.configs.kv_cache import int8, update

aten = torch.ops.aten
_DEEPEST = 64  # Calls that a slice moves through. Each takes three frames of the stack.


@dataclass(frozen=True)
class Span:
    """A run of positions."""

    length: Node  # A size.
    start: Node | None = None  # A tensor of one number. None is 0.
    kept: tuple[Node, ...] = ()  # Lists of positions that are proven to lie within it.

    def positions(self, graph: GraphEditor) -> Node:
        counted = graph.call(aten.arange.default, self.length)
        return graph.call(aten.add.Tensor, counted, self.start) if self.start else counted


def reached(graph: GraphEditor, node: Node, axis: int) -> Iterator[tuple[Node, int]]:
    """Each node that a cut would come to, and its axis of positions. Axes count from the end."""
    waiting = {(node, axis): None}
    seen = set()
    while waiting:
        (node, axis), _ = waiting.popitem()
        if (node, axis) not in seen:
            seen.add((node, axis))
            yield node, axis
            waiting |= dict.fromkeys((_sources(graph, node, axis) or {}).items())


def overlay(graph: GraphEditor, node: Node, axis: int) -> update.Place | None:
    """For a write of positions into a tensor that is no cache, such as a dequantized copy."""
    if fx.op(node) not in fx.WRITES or update.is_stored(node):
        return None
    write = update.place_of(graph, node)
    if not write or write.dim - len(fx.shape(node)) != axis:
        return None
    return write if fx.dtype(write.values) == fx.dtype(node) else None


def cut(graph: GraphEditor, node: Node, axis: int, span: Span, depth: int = 0) -> Node:
    """The span of a tensor along an axis, which counts from the end."""
    return graph.once((node, axis, span), partial(_cut, graph, node, axis, span, depth))


def _cut(graph: GraphEditor, node: Node, axis: int, span: Span, depth: int) -> Node:
    if not has_axis(node, axis):
        return node
    shape = fx.shape(node)
    first = first_column(graph, node, shape[-1]) if axis == -1 else None
    if first is not None and fx.dtype(node) == torch.int64 and set(shape[:-1]) <= {1}:
        columns = span.positions(graph)
        if first:
            columns = graph.call(aten.add.Scalar, columns, first)
        return graph.call(aten.reshape.default, columns, [*shape[:-1], -1])
    number, sources = fill_value(graph, node), _sources(graph, node, axis)
    write = overlay(graph, node, axis)
    if write and write.index not in span.kept:  # The write may fall outside the span.
        sources = None
    if number is not None and None not in (sizes := _sizes(graph, node, axis, span)):
        return graph.call(aten.full.default, sizes, number.item(), dtype=fx.dtype(node))
    if sources is None or depth == _DEEPEST:
        return _sliced(graph, node, axis, span)
    parts = {
        source: cut(graph, source, along, span, depth + 1) for source, along in sources.items()
    }
    if write:
        index = graph.call(aten.sub.Tensor, write.index, span.start) if span.start else write.index
        base = parts[node.all_input_nodes[0]]
        return graph.call(aten.index_put.default, base, [*[None] * write.dim, index], write.values)
    if fx.op(node) in (*RESHAPES, aten.expand.default):
        op = aten.expand.default if fx.op(node) is aten.expand.default else aten.reshape.default
        source = node.all_input_nodes[0]
        sizes = [-1 if size is None else size for size in _sizes(graph, node, axis, span)]
        return graph.call(op, parts.get(source, source), sizes)
    args, kwargs = map_arg((node.args, node.kwargs), lambda n: parts.get(n, n))
    return int8.in_floats(graph, graph.call(fx.op(node), *args, **kwargs))


def _sliced(graph: GraphEditor, node: Node, axis: int, span: Span) -> Node:
    if span.start:
        return graph.call(aten.index_select.default, node, axis, span.positions(graph))
    return graph.call(aten.slice.Tensor, node, axis, 0, span.length)


def _sizes(graph: GraphEditor, node: Node, axis: int, span: Span) -> list[int | Node | None]:
    sizes = graph.sizes(node)
    sizes[axis] = span.length
    return sizes


def _sources(graph: GraphEditor, node: Node, axis: int) -> dict[Node, int] | None:
    """The operands that the axis comes from, and where they have it. None if it starts here."""
    if update.written_by(node):
        return None
    if overlay(graph, node, axis):
        return {node.all_input_nodes[0]: axis}
    return sources_of_axis(node, axis)
