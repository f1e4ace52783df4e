"""Rotary position embedding."""

from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, match, rewrite
from xnnconfigs.analysis.axes import permutation
from xnnconfigs.configs.editing import with_rank

aten = torch.ops.aten


@rewrite(aten.add.Tensor, requires=["reduce"])
def rope(graph: GraphEditor, node: Node) -> Node | None:
    """`x * cos + rotate_half(x) * sin` becomes one product with a shared table, and one mean.

    With two dynamic axes, or in float16, it is lowered as it is spelled.
    """
    shape = fx.shape(node) if fx.dtype(node) in (torch.float32, torch.bfloat16) else ()
    if not 0 < len(shape) <= 4 or sum(map(fx.is_dynamic, shape)) > 1 or fx.data_sizes(node):
        return None
    for plain, turned in match.sum(node):
        for (x, cos), (rotated, sin) in product(match.product(plain), match.product(turned)):
            if not all(
                isinstance(n, Node) and fx.dtype(n) == fx.dtype(node) for n in (x, cos, sin)
            ):
                continue
            if not _is_rotation_of(rotated, x) or fx.shape(x) != shape:
                continue
            if fx.shape(cos) != fx.shape(sin) or fx.shape(cos)[-1:] != shape[-1:]:
                raise Refusal("its two tables differ in shape, or are narrower than its input")
            return _rotate(graph, x, cos, sin)
    return None


def _is_rotation_of(node: Node, x: Node) -> bool:
    """Whether the node is cat([-x[..., half:], x[..., :half]], -1)."""
    joined = match.call(node, aten.cat.default)
    if not joined or fx.shape(node) != fx.shape(x) or len(joined["tensors"]) != 2:
        return False
    (first, second), (*rows, width) = joined["tensors"], fx.shape(x)
    negation = match.call(first, aten.neg.default)
    if not negation or joined["dim"] not in (-1, len(rows)) or fx.is_dynamic(width):
        return False

    def is_half(part: Node, start: int) -> bool:
        cut = match.call(part, aten.slice.Tensor)
        if not cut or fx.shape(part) != (*rows, width // 2):
            return False
        return cut["self"] is x and (cut["start"] or 0) == start and cut["step"] == 1

    return is_half(negation["self"], width // 2) and is_half(second, 0)


def _rotate(graph: GraphEditor, x: Node, cos: Node, sin: Node) -> Node:
    call, (*rows, width) = graph.call, fx.shape(x)
    if order := permutation(x):  # Turning the tables once spares each layer a node.
        back = [order.index(dim) for dim in range(len(order))]
        if order[-1] == len(rows):
            tables = [with_rank(graph, table, len(order)) for table in (cos, sin)]
            turned = (call(aten.permute.default, table, back) for table in tables)
            rotated = _rotate(graph, x.all_input_nodes[0], *turned)
            return call(aten.permute.default, rotated, order)
    half = width // 2

    def reshaped(node: Node, *sizes: int) -> Node:
        return call(aten.reshape.default, node, _inferring([*fx.shape(node)[:-1], *sizes]))

    (cos0, cos1), (sin0, sin1) = (
        [call(aten.slice.Tensor, table, -1, start, start + half) for start in (0, half)]
        for table in (cos, sin)
    )
    # Entry [i, j] is what half i of x adds to half j of the result, doubled to undo the mean.
    entries = call(aten.cat.default, [cos0, sin1, call(aten.neg.default, sin0), cos1], -1)
    table = reshaped(call(aten.mul.Scalar, entries, 2), 2, 2, half)
    terms = call(aten.mul.Tensor, reshaped(x, 2, 1, half), table)
    # XNNPACK's mean drops the two axes before the last. It is thrice as slow on half rows.
    terms = call(aten.reshape.default, terms, _inferring([*rows, 2, 1, width]))
    return call(aten.mean.dim, terms, [-3, -2])


def _inferring(shape: Sequence[int]) -> list[int]:
    return [-1 if fx.is_dynamic(size) else size for size in shape]


# Cases.


@rope.cases
def _rope() -> Iterator[Case]:
    def rotary(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
        x = x.transpose(1, 2)
        return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()

    length = Dim("length", min=1, max=9)
    first, *more = ((randn(2, n, 3, 8), randn(n, 8)) for n in (5, 1, 9))
    yield Case(rotary, first, more=more, dynamic=[{1: length}, {0: length}])
    yield Case(
        rotary, (randn(1, 5, 3, 8), randn(5, 8)), nodes={"GlobalAvgPooling2d": 1}, traps=False
    )
