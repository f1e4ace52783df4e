"""Reduces a mask to its least form, and turns it into a bias that softmax can take."""

import math
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, fx
from xnnconfigs.configs.folding import fill_value

aten = torch.ops.aten
AND = ("__and__", "bitwise_and", "logical_and")
NOT = ("bitwise_not", "logical_not")
PICKS = ("slice", "narrow", "select", "index", "index_select", "unsqueeze", "clone", "alias")
_HIDDEN = 1e38  # Finite, so that a row with nothing visible gives no NaN.


def lean(graph: GraphEditor, mask: Node | None) -> Node | None:
    """An equivalent mask without its broadcasts, boolean if it can be. None hides nothing."""
    if mask is None:
        return None
    return graph.once(("lean", mask), lambda: _lean(graph, fx.skip_copies(mask)))


def _lean(graph: GraphEditor, mask: Node) -> Node | None:
    name, is_bool = fx.base_name(mask), fx.dtype(mask) == torch.bool
    known = graph.value(mask) if graph.value(mask) is not None else fill_value(graph, mask)
    if known is not None:
        return None if (known.all() if is_bool else not known.any()) else mask
    if name == "expand":
        return lean(graph, mask.all_input_nodes[0])
    if is_bool and name in AND and len(mask.all_input_nodes) == 2:
        sides = [side for side in (lean(graph, n) for n in mask.all_input_nodes) if side]
        if sides == mask.all_input_nodes:
            return mask
        return graph.call(fx.op(mask), *sides) if len(sides) == 2 else next(iter(sides), None)
    if fx.op(mask) is aten.ge.Scalar and mask.args[1] == 0 and _counts_up(mask.args[0]):
        return None
    if name == "where" and [_number(graph, n) for n in mask.args[1:]] == [0, -math.inf]:
        return lean(graph, mask.all_input_nodes[0])
    if name == "masked_fill" and [_number(graph, mask.args[n]) for n in (0, 2)] == [0, -math.inf]:
        hidden = mask.all_input_nodes[1]
        negated = fx.base_name(hidden) in NOT and fx.dtype(hidden.all_input_nodes[0]) == torch.bool
        return lean(
            graph,
            hidden.all_input_nodes[0] if negated else graph.call(aten.logical_not.default, hidden),
        )
    return mask


def _number(graph: GraphEditor, operand: Any) -> Any:
    if not isinstance(operand, Node):
        return operand
    known = graph.value(operand) if graph.value(operand) is not None else fill_value(graph, operand)
    return None if known is None or known.min() != known.max() else known.max().item()


def _counts_up(node: Any) -> bool:
    """Whether a tensor is arange(n), perhaps reshaped or moved up."""
    if fx.base_name(node) == "add" and fx.dtype(node) and not node.kwargs:
        shift = node.args[1]
        return isinstance(shift, int) and 0 <= shift < 2**22 and _counts_up(node.args[0])
    if fx.base_name(node) in ("unsqueeze", "reshape", "expand"):
        return _counts_up(node.args[0])
    return fx.op(node) is aten.arange.default


def causal_bias(graph: GraphEditor, q: Node, k: Node) -> Node:
    def counted(size: Any) -> Node:
        if isinstance(size, int):
            return graph.once(size, lambda: graph.constant(torch.arange(float(size))))
        return graph.call(aten.arange.default, size, dtype=torch.float32)

    rows, columns = (counted(graph.size(x, -2)) for x in (q, k))
    ahead = graph.call(aten.sub.Tensor, graph.call(aten.unsqueeze.default, rows, 1), columns)
    return graph.call(aten.mul.Scalar, graph.call(aten.clamp.default, ahead, -1, 0), _HIDDEN)


def _as_numbers(graph: GraphEditor, mask: Any) -> Node:
    """A mask in float32. Comparisons with column numbers are faster inside the delegate."""
    call, name, sides = graph.call, fx.base_name(mask), mask.all_input_nodes
    if fx.dtype(mask) == torch.float32:
        return mask
    if name in AND and fx.dtype(mask) == torch.bool and len(sides) == 2:
        return call(aten.mul.Tensor, *(_as_numbers(graph, side) for side in sides))
    whole = len(sides) == 2 and all(fx.dtype(side) == torch.int64 for side in sides)
    if name in ("le", "lt", "ge", "gt") and whole and any(map(_is_exact_in_float, sides)):
        low, high = (_as_numbers(graph, side) for side in sides[:: 1 if name[0] == "l" else -1])
        margin = call(aten.sub.Tensor, high, low)
        return call(aten.clamp.default, call(aten.add.Scalar, margin, int(name[1] == "e")), 0, 1)
    return call(aten._to_copy.default, mask, dtype=torch.float32)


def _is_exact_in_float(node: Node) -> bool:
    most = [fx.size_range(node, size)[1] for size in fx.shape(node)]
    return _counts_up(node) and all(size is not None and size < 2**22 for size in most)


def _shows_first_column(graph: GraphEditor, mask: Node) -> bool:
    """Whether a mask is `columns <= positions` or its like, with no position before column 0."""
    name, sides = fx.base_name(mask), mask.all_input_nodes
    if name not in ("le", "lt", "ge", "gt") or len(sides) != 2:
        return False
    columns, positions = sides[:: 1 if name[0] == "l" else -1]
    while fx.base_name(columns) in ("unsqueeze", "reshape") and set(fx.shape(columns)[:-1]) <= {1}:
        columns = columns.all_input_nodes[0]
    return fx.op(columns) is aten.arange.default and _least(graph, positions) >= (name[1] == "t")


def _least(graph: GraphEditor, node: Any) -> float:
    """A proven lower limit of a size, or of a tensor of positions."""
    if not isinstance(node, Node):
        return node
    if isinstance(size := node.meta.get("val"), torch.SymInt):
        # Export takes a length to be at least 2, though 1 arrives, so only a sign is trusted.
        signed = size.node.expr.is_Symbol and fx.size_range(node, size.node.expr)[0] >= 0
        return 0 if signed else -math.inf
    if fx.dtype(node) != torch.int64:
        return -math.inf
    if (known := graph.value(node)) is not None and known.numel():
        return known.min().item()
    if fx.base_name(node) == "add" and len(node.args) == 2 and not node.kwargs:
        return sum(_least(graph, term) for term in node.args)
    if fx.base_name(node) in (*PICKS, "reshape", "expand"):
        return _least(graph, node.args[0])
    return 0 if fx.op(node) is aten.arange.default else -math.inf


def bias_and_rows(graph: GraphEditor, mask: Node | None) -> tuple[Node | None, Node | None]:
    """The bias, and 1 or 0 for each row that sees something or nothing. Eager zeroes the latter."""
    if mask is None:
        return None, None
    call, is_bool, known = graph.call, fx.dtype(mask) == torch.bool, graph.value(mask)
    sees_something = _shows_first_column(graph, mask)
    if known is not None:
        sees_something = bool((known if is_bool else known > -math.inf).any(-1).all())
    mask = _as_numbers(graph, mask)
    if is_bool:
        visible, bias = mask, call(aten.mul.Scalar, call(aten.sub.Scalar, mask, 1), _HIDDEN)
    else:  # The lowest finite number counts as visible, so it is halved to stay apart from -inf.
        lifted = call(aten.add.Scalar, call(aten.mul.Scalar, mask, 0.5), 2e38)
        visible, bias = call(aten.clamp.default, lifted, 0, 1), mask
    if sees_something:
        return bias, None
    rows = call(aten.clamp.default, call(aten.sum.dim_IntList, visible, [-1], True), None, 1)
    if not is_bool:  # The floor is -inf under a row that sees something, and 0 under the others.
        floor = call(
            aten.rsub.Scalar, call(aten.reciprocal.default, call(aten.rsub.Scalar, rows, 1)), 1
        )
        bias = call(aten.maximum.default, bias, floor)
    return bias, rows


def zero_hidden_rows(graph: GraphEditor, result: Node, rows: Node | None) -> Node:
    if rows is None:
        return result
    if fx.dtype(result) != fx.dtype(rows):
        rows = graph.call(aten._to_copy.default, rows, dtype=fx.dtype(result))
    return graph.call(aten.mul.Tensor, result, rows)
