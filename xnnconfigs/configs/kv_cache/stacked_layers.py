"""One buffer that holds the caches of several layers becomes one buffer for each."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import randn
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, graph_pass, match
from xnnconfigs.configs.samples import Net, causal_attention
from xnnconfigs.core.config import NodeRewrite

aten = torch.ops.aten
_SCATTERS = (aten.select_scatter.default, aten.slice_scatter.default)
_LEAST_RANK = 4


@dataclass(frozen=True, order=True)
class _Piece:
    """A fixed range of one axis."""

    dim: int
    start: int
    end: int
    drops_axis: bool

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        part = whole.narrow(self.dim, self.start, self.end - self.start)
        return (part.squeeze(self.dim) if self.drops_axis else part).clone()


@graph_pass(
    aten.select.int, aten.slice.Tensor, aten.unbind.int, requires=["kv_cache"], phase="fuse"
)
def cache_layers(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Splits a buffer that is only used as `buffer[layer]` into one buffer for each layer.

        cache[0], cache[1]  ->  cache_0, cache_1

    Each of them can then be written in place.
    """
    return partial(_split_buffer, graph, set())


def _split_buffer(graph: GraphEditor, replaced: set[Node], node: Node) -> Node | None:
    """`replaced` holds the readers of the buffers that are split already."""
    buffer = node.all_input_nodes[0]
    if not graph.is_state(buffer) or len(fx.shape(buffer)) < _LEAST_RANK:
        return None
    uses = None if node in replaced else _uses(graph, buffer, replaced)
    pieces = sorted({piece for piece in (uses or {}).values() if piece})
    if not uses or len(pieces) < 2 or not any(map(_writes_positions, uses)):
        return None
    if not all(a.dim == b.dim and a.end <= b.start for a, b in pairwise(pieces)):
        return None
    parts = graph.split_state(buffer, [piece.of for piece in pieces])
    if not parts:
        raise Refusal("the caller or another method sees the whole buffer")
    final = graph.final_state(buffer)
    replaced.update(uses, *(use.all_input_nodes[:1] for use in uses))
    versions = {buffer: dict(zip(pieces, parts, strict=True))}
    for use, piece in uses.items():
        held = versions[_whole_of(use)]
        assert piece
        if fx.op(use) in _SCATTERS:
            versions[use] = held | {piece: fx.arguments(use)["src"]}
        else:
            graph.replace(use, held[piece])
    for piece, part in zip(pieces, parts, strict=True):
        graph.set_state(part, versions[final][piece])
    return node


def _whole_of(use: Node) -> Node:
    source = use.all_input_nodes[0]
    is_unbound = fx.op(use) is operator.getitem and fx.op(source) is aten.unbind.int
    return source.all_input_nodes[0] if is_unbound else source


def _writes_positions(use: Node) -> bool:
    source = fx.skip_copies(fx.arguments(use)["src"]) if fx.op(use) in _SCATTERS else None
    return fx.op(source) in fx.WRITES


def _uses(
    graph: GraphEditor, buffer: Node, replaced: set[Node]
) -> dict[Node, _Piece | None] | None:
    """Each read and write of the buffer, in order. None if one takes more than a piece."""
    found: dict[Node, _Piece | None] = {}
    versions, final = [buffer], graph.final_state(buffer)
    for version in versions:
        for user in [user for user in version.users if user not in replaced]:
            if user.op == "output":
                if version is not final or fx.results(buffer.graph).count(final) > 1:
                    return None
            else:
                for use in user.users if fx.op(user) is aten.unbind.int else [user]:
                    found[use] = _piece(use)
                    if not found[use] or _whole_of(use) is not version:
                        return None
                if fx.op(user) in _SCATTERS:
                    versions.append(user)
    if final not in versions:
        return None
    return {node: found[node] for node in buffer.graph.nodes if node in found}


def _piece(use: Node) -> _Piece | None:
    if fx.op(use) is operator.getitem:
        named = match.call(use.args[0], aten.unbind.int)
        named = named and {**named, "index": use.args[1]}
    else:
        named = match.call(use, aten.select.int, aten.slice.Tensor, *_SCATTERS)
    if not named or any(isinstance(named.get(name), Node) for name in ("index", "start", "end")):
        return None
    if "src" in named and fx.dtype(named["src"]) != fx.dtype(use):
        return None
    shape = fx.shape(named["self"])
    dim = named["dim"] % len(shape)
    if "index" in named:
        index = named["index"] % shape[dim]
        return _Piece(dim, index, index + 1, True)
    start, end, step = slice(named["start"], named["end"], named["step"]).indices(shape[dim])
    return _Piece(dim, start, end, False) if step == 1 and start < end else None


# Cases.


def _layers(m: Any, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
    for layer in range(2):
        m.cache[layer, 0].index_copy_(2, at, x.sin())
        m.cache[layer, 1, :, :, at] = x.cos()
        x = causal_attention(x, m.cache[layer, 0], m.cache[layer, 1], at)
    return x


@cache_layers.cases
def _cache_layers() -> Iterator[Case]:
    first, *more = ((randn(1, 2, 1, 4), torch.tensor([at])) for at in (3, 4, 11, 0))
    net = Net(_layers, cache=randn(2, 2, 1, 2, 12, 4))
    yield Case(net, first, more=more, delegates=3, traps=False)
