"""Each way to write a cache becomes the one form of index_put that can run in place."""

import math
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx
from xnnconfigs.analysis import positions
from xnnconfigs.analysis.axes import PERMUTES, permutation
from xnnconfigs.analysis.dtypes import are_alike, widens
from xnnconfigs.analysis.graph import behind, is_result

aten = torch.ops.aten
_PARTS = (aten.slice.Tensor, aten.select.int)
_HEADS_FIRST = (0, 2, 1, 3)
_ON_THE_WAY = (*PERMUTES, aten.slice.Tensor, aten.narrow.default)


@dataclass(frozen=True)
class Place:
    """What a write puts where."""

    dim: int
    index: Node  # Positions along that axis, never negative.
    values: Node


def state_behind(graph: GraphEditor, node: Node) -> Node | None:
    while fx.op(node) in fx.WRITES or fx.op(node) is aten.alias.default:
        node = node.all_input_nodes[0]
    return node if graph.is_state(node) else None


def is_stored(write: Node) -> bool:
    """Whether a write is to a buffer or an input, or its result is kept."""
    base = write
    while fx.op(base) in (*fx.WRITES, aten.alias.default, aten.scatter.src):
        base = base.all_input_nodes[0]
    return base.op == "placeholder" or is_result(write)


def written_by(node: Node) -> Node | None:
    """The write that gives this cache, perhaps as a view of a flat buffer."""
    if fx.op(node) is aten.reshape.default and len(fx.shape(node.all_input_nodes[0])) == 2:
        node = node.all_input_nodes[0]
    return node if fx.op(node) in (*fx.WRITES, aten.scatter.src) and is_stored(node) else None


def rewritten(graph: GraphEditor, node: Node) -> Node | None:
    named, cache = fx.arguments(node), fx.skip_copies(node.all_input_nodes[0])
    if fx.op(node) is aten.index_copy.default:
        positions.written_positions(graph).add(named["index"])
    if fx.op(node) is aten.slice_scatter.default and are_alike(named["src"], cache):
        return _copied(graph, named["src"])
    if named.get("accumulate") or not fx.tensors(cache)[0].is_contiguous():
        return None
    position = place_of(graph, node)
    if position is None:
        return _by_rows(graph, node, cache) if fx.op(node) is aten.index_put.default else None
    dim, index, values = position.dim, position.index, position.values
    wanted = list(fx.shape(cache))
    wanted[dim] = fx.shape(index)[0]
    if list(fx.shape(values)) != wanted or fx.dtype(values) != fx.dtype(cache):
        return None
    turns = dim == 1 and _is_read_heads_first(node) and is_only_use(graph, node, cache)
    if turns and graph.reshape_state(cache, lambda data: data.permute(_HEADS_FIRST)):
        write = _put(graph, cache, 2, index, graph.call(aten.permute.default, values, _HEADS_FIRST))
        graph.set_state(cache, write)
        return graph.call(aten.permute.default, write, _HEADS_FIRST)
    return _put(graph, cache, dim, index, values)


def _put(graph: GraphEditor, cache: Node, dim: int, index: Node, values: Node) -> Node:
    if not fx.tensors(values)[0].is_contiguous():
        values = graph.call(aten.clone.default, values, memory_format=torch.contiguous_format)
    write = graph.call(aten.index_put.default, cache, [*[None] * dim, index], values)
    return graph.allow_in_place(write)


def _copied(graph: GraphEditor, node: Node) -> Node:
    """An assignment's right side, if it fills the left side without broadcasting."""
    source = node
    if fx.op(source) is aten.copy.default:
        source = fx.arguments(source)["src"]
    if fx.op(source) is aten.expand.default:
        source = source.all_input_nodes[0]
    if fx.dtype(source) != fx.dtype(node) or len(fx.shape(source)) > len(fx.shape(node)):
        return node
    source = graph.with_rank(source, len(fx.shape(node)))
    # Export has asserted that two dynamic sizes here are equal, however it writes them.
    pairs = zip(fx.shape(source), fx.shape(node), strict=True)
    fits = all(a == b or (fx.is_dynamic(a) and fx.is_dynamic(b)) for a, b in pairs)
    return source if fits else node


def place_of(graph: GraphEditor, node: Node) -> Place | None:
    named, rank = fx.arguments(node), len(fx.shape(node))
    if rank == 0:
        return None
    if fx.op(node) is aten.index_put.default:
        return _place_of_index_put(graph, node)
    dim = named["dim"] % rank
    if fx.op(node) is aten.index_copy.default:
        is_list = len(fx.shape(named["index"])) == 1
        return Place(dim, named["index"], named["source"]) if is_list else None
    values, selects = _copied(graph, named["src"]), fx.op(node) is aten.select_scatter.default
    start = named["index"] if selects else named["start"] or 0
    if selects:
        values = graph.call(aten.unsqueeze.default, values, dim)
    elif named["step"] != 1 or _may_be_negative(start):
        return None
    count = graph.call(aten.arange.default, graph.size(values, dim))
    index = graph.call(aten.add.Scalar, count, start)
    if selects:
        index = graph.wrap_index(index, graph.size(node, dim))
    return Place(dim, index, values)


def _place_of_index_put(graph: GraphEditor, node: Node) -> Place | None:
    named = fx.arguments(node)
    given = {dim: index for dim, index in enumerate(named["indices"]) if index}
    if len(given) != 1 or named["accumulate"]:
        return None
    dim, index = given.popitem()
    if len(fx.shape(index)) != 1 or fx.dtype(index) not in (torch.int64, torch.int32):
        return None
    values = graph.with_rank(named["values"], len(fx.shape(node)))
    return Place(dim, graph.wrap_index(index, graph.size(node, dim)), values)


def _may_be_negative(start: int | Node) -> bool:
    if isinstance(start, int):
        return start < 0
    return fx.size_range(start, start.meta["val"].node.expr)[0] < 0


def is_only_use(graph: GraphEditor, write: Node, cache: Node) -> bool:
    """Whether this write is the buffer's only use. Dead slices, left of assignments, are none."""

    def is_used(node: Node) -> bool:
        readers = behind(node, lambda n: n.users.keys() - {write})
        return readers[-1].op == "output"

    others = cache.users.keys() - {write}
    are_dead = all(fx.op(user) in _PARTS and not is_used(user) for user in others)
    return graph.is_state(cache) and graph.final_state(cache) is write and are_dead


def _is_read_heads_first(write: Node) -> bool:
    shape = fx.shape(write)
    if len(shape) != 4 or shape[2] in (1, shape[1]):
        return False
    readers = [write]
    for reader in readers:
        if permutation(reader) == _HEADS_FIRST:
            return True
        readers += [user for user in reader.users if fx.op(user) in _ON_THE_WAY or widens(user)]
    return False


def _by_rows(graph: GraphEditor, node: Node, cache: Node) -> Node | None:
    """A write with several indices, as for a batch at different positions, on a flat buffer."""
    _, indices, values, _ = fx.arguments(node).values()
    shape = fx.shape(cache)
    whole_numbers = all(n is None or fx.dtype(n) == torch.int64 for n in indices)
    if len(indices) >= len(shape) or not whole_numbers or not is_only_use(graph, node, cache):
        return None

    def numbered() -> Node:
        counted = torch.arange(math.prod(shape[:-1]), dtype=torch.int32)
        return graph.constant(counted.view(shape[:-1]))

    numbers = graph.once(("rows", shape), numbered)
    rows = graph.call(aten.index.Tensor, numbers, indices)
    values = graph.with_rank(values, len(fx.shape(rows)) + 1)
    if fx.shape(values) != (*fx.shape(rows), shape[-1]) or fx.dtype(values) != fx.dtype(cache):
        return None
    if not graph.reshape_state(cache, lambda data: data.reshape(-1, shape[-1])):
        return None
    flat = graph.call(aten.reshape.default, values, [-1, shape[-1]])
    write = _put(graph, cache, 0, graph.call(aten.reshape.default, rows, [-1]), flat)
    graph.set_state(cache, write)
    return graph.call(aten.reshape.default, write, shape)
