"""where and masked_fill, for which XNNPACK has no node."""

import math
from collections.abc import Iterator

import torch
from torch import randn
from torch.fx import Node

from xnnconfigs import Builder, Case, GraphEditor, Value, composite, fx, lowering, rewrite
from xnnconfigs.analysis import masks
from xnnconfigs.analysis.constants import contents, fill_value, scalar
from xnnconfigs.analysis.dtypes import are_alike, is_float

aten = torch.ops.aten


@rewrite(*masks.CHOICES, phase="simplify")
def settled_choices(graph: GraphEditor, node: Node) -> Node | None:
    """Replaces a where or masked_fill by one branch, if its condition is the same everywhere.

    where(all true, a, b)  ->  a
    """
    where = masks.where_of(node)
    assert where
    known = contents(graph, masks.before_broadcast(where.condition))
    if known is None:
        known = fill_value(graph, masks.before_broadcast(where.condition))
    if known is None or not known.numel() or known.any() != known.all():
        return None
    taken = where.if_true if known.all() else where.if_false
    return graph.call(aten.clone.default, taken) if are_alike(taken, node) else None


@lowering(aten.where.self, default=False)
def finite_where(b: Builder, condition: Value, first: Value, second: Value) -> Value:
    """Lowers where and masked_fill of finite tensors. It is off by default.

    A NaN or inf in the branch that is not taken gives NaN. A fill value may be infinite.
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


@rewrite(*masks.CHOICES, requires=["blend"], phase="decompose")
def finite_comparisons(graph: GraphEditor, node: Node) -> Node | None:
    """With `finite_where`, a condition that compares floats is computed in the delegate too.

        where(a > b, x, y)  ->  blend(ceil(clamp(a - b, 0, 1)), x, y)

    Numbers that differ by less than 1e-38 count as equal.
    """
    where = masks.where_of(node)
    assert where
    condition, branches = where.condition, [where.if_true, where.if_false]
    if not is_float(node) or not _compares_floats(graph, condition):
        return None
    for index, branch in enumerate(branches):
        if not isinstance(branch, Node):
            branches[index] = graph.constant(torch.tensor(branch, dtype=fx.dtype(node)))
        elif fx.dtype(branch) != fx.dtype(node):
            return None
    return graph.fuse(blend, _as_numbers(graph, condition), *branches)


def _parts(condition: Node) -> list[Node]:
    opposite = masks.negated(condition)
    return [opposite] if opposite else masks.both_sides(condition) or masks.either_side(condition)


def _compares_floats(graph: GraphEditor, condition: Node) -> bool:
    if not masks.comparison_of(condition):
        return any(_compares_floats(graph, part) for part in _parts(condition))
    x, other = fx.arguments(condition).values()
    limit = scalar(graph, other)
    if not is_float(x) or not abs(limit or 0) <= torch.finfo(x.meta["val"].dtype).max:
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
        if masks.both_sides(condition):
            return call(aten.mul.Tensor, *parts)
        return call(aten.clamp.default, call(aten.add.Tensor, *parts), 0, 1)
    found, dtype = masks.comparison_of(condition), fx.dtype(condition.all_input_nodes[0])
    assert found
    left, right = (  # Eager rounds a number to the tensor's dtype.
        side if isinstance(side, Node) else graph.constant(torch.tensor(side, dtype=dtype))
        for side in (found.left, found.right)
    )
    wide = [graph.cast(side, torch.float32) for side in (left, right)]
    gap = call(aten.sub.Tensor, *(wide if found.holds_if_equal else wide[::-1]))
    if not found.is_order:
        gap = call(aten.abs.default, gap)
    holds = call(aten.ceil.default, call(aten.clamp.default, gap, 0, 1))
    return call(aten.rsub.Scalar, holds, 1) if found.holds_if_equal else holds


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
