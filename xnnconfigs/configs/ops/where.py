"""where and masked_fill, for which XNNPACK has no node."""

import math
from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, composite, fx, lowering, match, rewrite
from xnnconfigs.analysis.constants import contents, fill_value
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.configs.attention.mask import simplify

aten = torch.ops.aten
_ABOVE = (aten.gt.Scalar, aten.gt.Tensor, aten.le.Scalar, aten.le.Tensor)
_BELOW = (aten.lt.Scalar, aten.lt.Tensor, aten.ge.Scalar, aten.ge.Tensor)
_APART = (aten.ne.Scalar, aten.ne.Tensor, aten.eq.Scalar, aten.eq.Tensor)
_NEGATED = (*_ABOVE[2:], *_BELOW[2:], *_APART[2:])


@rewrite(*simplify.CHOICES)
def settled_choices(graph: GraphEditor, node: Node) -> Node | None:
    """A where or masked_fill whose condition is the same everywhere is one of its branches."""
    condition, branches = _operands(node)
    known = contents(graph, simplify.unspread(condition))
    if known is None:
        known = fill_value(graph, simplify.unspread(condition))
    if known is None or not known.numel() or known.any() != known.all():
        return None
    taken = branches[0 if known.all() else 1]
    if not isinstance(taken, Node) or fx.dtype(taken) != fx.dtype(node):
        return None
    return graph.call(aten.clone.default, taken) if fx.shape(taken) == fx.shape(node) else None


def _operands(choice: Node) -> tuple[Node, list[Node | float]]:
    """The condition, and what is taken where it holds and where it does not."""
    named = fx.arguments(choice)
    if "mask" in named:
        return named["mask"], [named["value"], named["self"]]
    return named["condition"], [named["self"], named["other"]]


@lowering(aten.where.self, default=False)
def finite_where(b: Builder, condition: Value, first: Value, second: Value) -> Value:
    """where and masked_fill of finite tensors. NaN or inf in the branch not taken gives NaN.

    A fill value may be infinite.
    """
    taken = b.cast(condition, torch.float32)
    return _share(b, first, taken) + _share(b, second, 1 - taken)


def _share(b: Builder, branch: Value, taken: Value) -> Value:
    """The branch where `taken` is 1, and 0 where it is 0."""
    known = b.read(branch)
    branch = b.cast(branch, torch.float32)
    if known is None or known.isfinite().all():
        return branch * taken
    is_one_number = bool((known == known.flatten()[0]).all())
    b.require(is_one_number, "a constant branch holds NaN, or inf beside other numbers")
    infinite = 1 / (1 - taken) - 1
    return infinite * b.constant(known.sign())


def _blend(taken: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    return torch.where(taken != 0, first, second)


@composite(_blend, requires=["finite_where"])
def blend(b: Builder, taken: Value, first: Value, second: Value) -> Value:
    """Serializes what `finite_comparisons` makes."""
    return finite_where.body(b, taken, first, second)


@rewrite(*simplify.CHOICES, requires=["blend"])
def finite_comparisons(graph: GraphEditor, node: Node) -> Node | None:
    """With `finite_where`, a condition that compares floats is computed in the delegate too.

    Numbers that differ by less than 1e-38 count as equal.
    """
    condition, branches = _operands(node)
    if not is_float(node) or not _compares_floats(graph, condition):
        return None
    for place, branch in enumerate(branches):
        if not isinstance(branch, Node):
            branches[place] = graph.constant(torch.tensor(branch, dtype=fx.dtype(node)))
        elif fx.dtype(branch) != fx.dtype(node):
            return None
    return graph.fuse(blend, _as_numbers(graph, condition), *branches)


def _parts(condition: Node) -> list[Node]:
    opposite = simplify.negated(condition)
    return (
        [opposite]
        if opposite
        else simplify.both_sides(condition) or simplify.either_side(condition)
    )


def _compares_floats(graph: GraphEditor, condition: Node) -> bool:
    named = match.call(condition, *_ABOVE, *_BELOW, *_APART)
    if not named:
        return any(_compares_floats(graph, part) for part in _parts(condition))
    x, other = named.values()
    limit = simplify.number(graph, other)
    if not is_float(x) or (
        limit is not None and not abs(limit) <= torch.finfo(fx.tensors(x)[0].dtype).max
    ):
        return False
    return fx.dtype(other) == fx.dtype(x) if isinstance(other, Node) else True


def _as_numbers(graph: GraphEditor, condition: Node) -> Node:
    """1 where it holds, and 0 elsewhere."""
    call = graph.call
    if not _compares_floats(graph, condition):
        return call(aten._to_copy.default, condition, dtype=torch.float32)
    if parts := [_as_numbers(graph, part) for part in _parts(condition)]:
        if len(parts) == 1:
            return call(aten.rsub.Scalar, parts[0], 1)
        if simplify.both_sides(condition):
            return call(aten.mul.Tensor, *parts)
        return call(aten.clamp.default, call(aten.add.Tensor, *parts), 0, 1)
    x, other = condition.args
    assert isinstance(x, Node)
    if not isinstance(other, Node):  # Eager rounds the number to the tensor's dtype.
        other = graph.constant(torch.tensor(other, dtype=fx.dtype(x)))
    wide = [call(aten._to_copy.default, side, dtype=torch.float32) for side in (x, other)]
    gap = call(aten.sub.Tensor, *(wide[::-1] if fx.op(condition) in _BELOW else wide))
    if fx.op(condition) in _APART:
        gap = call(aten.abs.default, gap)
    holds = call(aten.ceil.default, call(aten.clamp.default, gap, 0, 1))
    return call(aten.rsub.Scalar, holds, 1) if fx.op(condition) in _NEGATED else holds


# Cases.


_ON = {"enable": ["finite_where"]}


@settled_choices.cases
def _settled_choices() -> Iterator[Case]:
    def chosen(x: torch.Tensor) -> torch.Tensor:
        return torch.where(torch.arange(5) >= 0, x * 2, math.nan).masked_fill(x.new_zeros(1) > 0, 1)

    yield Case(chosen, randn(2, 3, 4, 5), extreme=True)


@finite_where.cases
def _finite_where() -> Iterator[Case]:
    x, y, mask = randn(2, 3, 4, 5), randn(4, 5), randn(3, 1, 5) > 0
    yield Case(lambda x, y, mask: torch.where(mask, x * 2, y).sin(), (x, y, mask))
    yield Case(lambda x, mask: (x * 2).masked_fill(mask, -math.inf).exp(), (x, mask))
    yield Case(lambda x, mask: (x * 2).masked_fill(mask, math.nan), (x, mask), refused="NaN")


@blend.cases
def _blend_cases() -> Iterator[Case]:
    yield Case(lambda x: torch.where(x > 0, x, x * 0.1), randn(2, 3, 4, 5), options=_ON)


@finite_comparisons.cases
def _finite_comparisons() -> Iterator[Case]:
    def chosen(x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        conditions = x >= y, x == y, (x < 0.1) | (x != y), ~(x <= 1) & (y > 0)
        return [x.masked_fill(condition, 7) for condition in conditions]

    yield Case(chosen, (randn(4, 9).round() / 10, randn(9).round() / 10), options=_ON)
