"""Turns masks into the float32 terms that attention's kernels take. Layers share this work."""

import math
from dataclasses import dataclass, field

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, Refusal, fx
from xnnconfigs.analysis import masks, positions
from xnnconfigs.configs.attention.call import AttentionCall, Mask
from xnnconfigs.configs.attention.score_mod import TermOp

aten = torch.ops.aten
_HIDDEN = 1e38  # Finite, so that a row with nothing visible gives no NaN.


@dataclass
class Terms:
    """Tensors that broadcast against the scores, and a TermOp for each."""

    nodes: list[Node] = field(default_factory=list)
    steps: str = ""
    rows: Node | None = None  # 1 for a row that sees something, else 0. SDPA zeroes the latter.

    def append(self, step: TermOp, node: Node) -> None:
        self.nodes.append(node)
        self.steps += step


def terms_of(graph: GraphEditor, call: AttentionCall) -> Terms:
    terms = Terms()
    if call.is_causal and call.masks:
        raise Refusal("it has both a mask and is_causal")
    if call.is_causal:
        terms.append(TermOp.ADD, _causal(graph, call.q, call.k))
    for mask in call.masks:
        if mask.replaces:
            _replacing(graph, mask, terms)
        elif call.zeroes_masked_rows and mask.hidden == -math.inf:
            _sparing_masked_rows(graph, mask, terms)
        else:
            terms.append(TermOp.ADD, _added(graph, mask))
    if call.sinks:
        terms.append(TermOp.SINK, _as_numbers(graph, call.sinks))
    return terms


def _causal(graph: GraphEditor, q: Node, k: Node) -> Node:
    def counted(size: int | Node | None) -> Node:
        if isinstance(size, int):
            return graph.once(size, lambda: graph.constant(torch.arange(float(size))))
        return graph.call(aten.arange.default, size, dtype=torch.float32)

    rows, columns = (counted(graph.size(x, -2)) for x in (q, k))
    ahead = graph.call(aten.sub.Tensor, graph.call(aten.unsqueeze.default, rows, 1), columns)
    return graph.call(aten.mul.Scalar, graph.call(aten.clamp.default, ahead, -1, 0), _HIDDEN)


def _as_numbers(graph: GraphEditor, mask: Node) -> Node:
    """A mask in float32. Comparisons with column numbers are faster inside the delegate."""
    call = graph.call
    if fx.dtype(mask) == torch.float32:
        return mask
    if sides := masks.both_sides(mask):
        return call(aten.mul.Tensor, *(_as_numbers(graph, side) for side in sides))
    if opposite := masks.negated(mask):
        return call(aten.rsub.Scalar, _as_numbers(graph, opposite), 1)
    order = positions.order_of(mask)
    if order and any(map(positions.is_exact_in_float, (order.low, order.high))):
        low, high = _as_numbers(graph, order.low), _as_numbers(graph, order.high)
        margin = call(aten.add.Scalar, call(aten.sub.Tensor, high, low), int(order.or_equal))
        return call(aten.clamp.default, margin, 0, 1)
    return call(aten._to_copy.default, mask, dtype=torch.float32)


def _added(graph: GraphEditor, mask: Mask) -> Node:
    numbers = _as_numbers(graph, mask.node)
    if not mask.is_boolean:
        return numbers
    if mask.hidden == -math.inf:
        return graph.call(aten.rsub.Scalar, graph.call(aten.reciprocal.default, numbers), 1)
    return graph.call(aten.mul.Scalar, graph.call(aten.rsub.Scalar, numbers, 1), mask.hidden)


def _replacing(graph: GraphEditor, mask: Mask, terms: Terms) -> None:
    """A hidden score is squeezed between two limits, which holds for an infinite one too."""
    call = graph.call
    signs = call(aten.sub.Scalar, _as_numbers(graph, mask.node), 0.5)
    ceiling = call(aten.mul.Scalar, signs, math.inf)
    if mask.hidden == -math.inf:
        terms.append(TermOp.AT_MOST, ceiling)
        return
    floor = call(aten.neg.default, ceiling)
    terms.append(TermOp.AT_MOST, call(aten.clamp.default, ceiling, mask.hidden))
    terms.append(TermOp.AT_LEAST, call(aten.clamp.default, floor, None, mask.hidden))


def _sparing_masked_rows(graph: GraphEditor, mask: Mask, terms: Terms) -> None:
    call, known = graph.call, graph.value(mask.node)
    sees_something = positions.shows_first_column(graph, mask.node)
    if known is not None:
        shown = known if mask.is_boolean else known > -math.inf
        sees_something = bool(shown.any(-1).all())
    visible = scores = _as_numbers(graph, mask.node)
    if mask.is_boolean:
        scores = call(aten.mul.Scalar, call(aten.sub.Scalar, visible, 1), _HIDDEN)
    else:  # The lowest finite number counts as visible, so it is halved to stay apart from -inf.
        lifted = call(aten.add.Scalar, call(aten.mul.Scalar, scores, 0.5), 2e38)
        visible = call(aten.clamp.default, lifted, 0, 1)
    if not sees_something:
        seen = call(aten.sum.dim_IntList, visible, [-1], True)
        terms.rows = call(aten.clamp.default, seen, None, 1)
    if terms.rows and not mask.is_boolean:
        # The floor is -inf under a row that sees something, and 0 under the others.
        fully_masked = call(aten.rsub.Scalar, terms.rows, 1)
        floor = call(aten.rsub.Scalar, call(aten.reciprocal.default, fully_masked), 1)
        scores = call(aten.maximum.default, scores, floor)
    terms.append(TermOp.ADD, scores)


def zero_masked_rows(graph: GraphEditor, result: Node, terms: Terms) -> Node:
    if terms.rows is None:
        return result
    return graph.call(aten.mul.Tensor, result, graph.cast(terms.rows, fx.dtype(result)))
