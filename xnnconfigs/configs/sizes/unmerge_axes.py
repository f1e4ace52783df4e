"""Keeps apart the dynamic axes that a model merges for a while, as nn.MultiheadAttention does.

XNNPACK's reshape infers one size, so with a dynamic batch and length it can neither make
`[batch * heads, length, width]` nor undo it. The undoing is pushed back through the ops that
treat that axis as a batch, until it meets the merge and both vanish.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any, TypeAlias

import sympy
import torch
from torch import nn, randn
from torch.export import Dim
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.axes import is_elementwise, permutation
from xnnconfigs.configs.quantized import linears
from xnnconfigs.configs.samples import Net

aten = torch.ops.aten
Size: TypeAlias = int | sympy.Expr
_MERGES_AND_SPLITS = (aten.reshape.default, aten.unflatten.int, aten.flatten.using_ints)
_SOFTMAXES = (aten.softmax.int, aten._softmax.default)


@dataclass(frozen=True)
class _AxisSplit:
    """One axis becomes two."""

    dim: int
    outer: Size
    inner: Size

    def of(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        return (*shape[: self.dim], self.outer, self.inner, *shape[self.dim + 1 :])


def _ratio(size: Size, part: Size) -> Size | None:
    """size / part, if that is whole whatever the sizes are."""
    above, below = sympy.fraction(sympy.cancel(sympy.sympify(size) / part))
    if below != 1:
        return None
    return int(above) if above.is_Integer else above


def _first_split(old: Sequence[Size], new: Sequence[Size]) -> _AxisSplit | None:
    """A dynamic axis that a reshape cuts in two."""
    for dim, size in enumerate(old):
        for edge in accumulate(new, mul) if fx.is_dynamic(size) else ():
            outer = _ratio(edge, math.prod(old[:dim]))
            inner = _ratio(size, outer) if outer not in (None, 1) else None
            if inner not in (None, 1):
                return _AxisSplit(dim, outer, inner)
    return None


class _Unmerger:
    def __init__(self, graph: GraphEditor, anchor: Node) -> None:
        self._graph = graph
        self._anchor = anchor

    def reshaped(self, x: Node, shape: tuple[Size, ...]) -> Node:
        while fx.shape(x) != shape and fx.op(x) in _MERGES_AND_SPLITS:
            x = x.all_input_nodes[0]
        if fx.shape(x) == shape:
            return x
        if split := _first_split(fx.shape(x), shape):
            return self.reshaped(self._split(x, split), shape)
        sizes = [self._size(size, x) for size in shape]
        if sizes.count(-1) > 1:
            raise Refusal(f"no tensor holds the sizes {list(shape)}", Cause.DYNAMIC_SHAPE)
        return self._graph.call(aten.reshape.default, x, sizes)

    def _size(self, size: Size, x: Node) -> int | Node:
        for holder in (x, self._anchor):
            shape = fx.shape(holder)
            if size in shape and (held := self._graph.size(holder, shape.index(size))) is not None:
                return held
        return -1 if fx.is_dynamic(size) else int(size)

    def _split(self, x: Node, split: _AxisSplit) -> Node:
        return self._graph.once((x, split), lambda: self._pushed(x, split))

    def _pushed(self, x: Node, split: _AxisSplit) -> Node:
        """x with one axis split, computed without ever merging it."""
        call, op, rank = self._graph.call, fx.op(x), len(fx.shape(x))
        if op in _MERGES_AND_SPLITS:
            return self.reshaped(x.all_input_nodes[0], split.of(fx.shape(x)))
        if order := permutation(x):
            return self._permuted(x.all_input_nodes[0], order, split)
        if op in linears.ANY_LINEAR and split.dim < rank - 1:
            return call(op, self._split(x.all_input_nodes[0], split), *x.args[1:], **x.kwargs)
        if op in _SOFTMAXES and (dim := fx.arguments(x)["dim"] % rank) != split.dim:
            scores = self._split(x.all_input_nodes[0], split)
            return call(op, scores, dim + (dim > split.dim), *x.args[2:], **x.kwargs)
        if op in (aten.bmm.default, aten.baddbmm.default) and split.dim == 0:
            return self._product(x, split)
        if is_elementwise(x):
            args, kwargs = map_arg((x.args, x.kwargs), lambda n: self._operand(n, rank, split))
            return call(op, *args, **{k: v for k, v in kwargs.items() if k != "memory_format"})
        reason = f"it splits a dynamic axis of {fx.base_name(x) or 'an input'}, beside another one"
        raise Refusal(reason, Cause.DYNAMIC_SHAPE)

    def _permuted(self, x: Node, order: Sequence[int], split: _AxisSplit) -> Node:
        cut = order[split.dim]
        wider = [dim + (dim > cut) for dim in order]
        wider.insert(split.dim + 1, cut + 1)
        return self._graph.call(
            aten.permute.default, self._split(x, replace(split, dim=cut)), wider
        )

    def _product(self, x: Node, split: _AxisSplit) -> Node:
        call, named = self._graph.call, fx.arguments(x)
        *term, left, right = (self._operand(n, 3, split) for n in x.args if isinstance(n, Node))
        product = call(aten.matmul.default, left, right)
        if named.get("alpha", 1) != 1:
            product = call(aten.mul.Tensor, product, named["alpha"])
        if not term or named["beta"] == 0:
            return product
        return call(aten.add.Tensor, product, term[0], alpha=named["beta"])

    def _operand(self, operand: Node, rank: int, split: _AxisSplit) -> Node:
        """One that broadcasts against a tensor of this rank."""
        dim = split.dim - rank + len(fx.shape(operand)) if fx.dtype(operand) else -1
        if dim < 0:
            return operand
        if fx.shape(operand)[dim] == 1:
            return self._graph.call(aten.unsqueeze.default, operand, dim)
        return self._split(operand, replace(split, dim=dim))


@rewrite(*_MERGES_AND_SPLITS, phase="simplify")
def unmerged_axes(graph: GraphEditor, node: Node) -> Node | None:
    """Keeps dynamic axes apart that a model merges and splits again, as nn.MultiheadAttention does.

    f(x.reshape(b * h, t, d)).reshape(b, h, t, d)  ->  f(x)
    """
    x, shape = node.all_input_nodes[0], fx.shape(node)
    if sum(map(fx.is_dynamic, shape)) < 2 or fx.data_sizes(node):
        return None
    if not _first_split(fx.shape(x), shape):
        return None
    result = _Unmerger(graph, node).reshaped(x, shape)
    return graph.call(aten.clone.default, result) if result.op == "placeholder" else result


# Cases.


def _attend(need_weights: bool, m: Any, x: torch.Tensor, hidden: torch.Tensor) -> list[object]:
    results = m.attention(x, x, x, key_padding_mask=hidden, need_weights=need_weights)
    return [result for result in results if result is not None]


@unmerged_axes.cases
def _unmerged_axes() -> Iterator[Case]:
    def padded(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        return randn(batch, length, 16), torch.arange(length) > torch.arange(batch)[:, None] + 1

    sizes = {0: Dim("batch", max=4), 1: Dim("length", max=9)}
    inputs: dict[str, Any] = {"more": [padded(4, 9), padded(1, 3)], "dynamic": [sizes, sizes]}
    attention = nn.MultiheadAttention(16, 4, batch_first=True)
    for need_weights in (False, True):
        net = Net(partial(_attend, need_weights), attention=attention)
        yield Case(net, padded(2, 5), may_stay=["where"], **inputs)
    summed = Case(lambda x: x.flatten(0, 1).cumsum(0).view(x.shape).sin(), randn(2, 3, 4))
    yield replace(summed, dynamic=sizes, refused=Cause.DYNAMIC_SHAPE)
