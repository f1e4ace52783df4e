"""Finds, at run time, which of a cache's columns the masks leave visible.

Masks that compare column numbers with positions give the answer from their positions, and are
then computed for those columns alone. Any other mask is scanned, once for all layers.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import torch
from torch.fx import Node

from xnnconfigs import Cause, GraphEditor, Refusal, fx
from xnnconfigs.analysis import positions
from xnnconfigs.analysis.limits import Limits, limits_of
from xnnconfigs.configs.attention.call import AttentionCall, Mask
from xnnconfigs.configs.attention.mask import simplify, tables
from xnnconfigs.configs.attention.tuning import TUNING
from xnnconfigs.configs.kv_cache.slice_pushdown import Span, cut

aten = torch.ops.aten
# A weight this far below another in its row is 0 after softmax, whatever the scores.
_VISIBLE, _INVISIBLE = -1e7, -1e8


@dataclass(frozen=True)
class Shortened:
    span: Span
    masks: tuple[Mask, ...]  # Cut down to the span.


def shortened(graph: GraphEditor, call: AttentionCall, kept: Iterable[Node]) -> Shortened:
    """The columns that attention must read. They include the positions in `kept`."""
    capacity = fx.shape(call.k)[-2]
    if fx.is_dynamic(capacity):
        raise Refusal("its keys have no fixed capacity", Cause.DYNAMIC_SHAPE)
    if call.is_causal or not call.masks:
        raise Refusal("it has no mask that tells the filled positions from the others")
    # In float16, the lowest number is all that a model can hide a score with.
    invisible = max(_INVISIBLE, *(torch.finfo(x.meta["val"].dtype).min for x in (call.q, call.v)))
    key = (call.masks, capacity, invisible, tuple(dict.fromkeys(kept)))
    return graph.once(key, partial(_shortened, graph, *key))


def _shortened(
    graph: GraphEditor,
    given: Sequence[Mask],
    capacity: int,
    invisible: float,
    kept: tuple[Node, ...],
) -> Shortened:
    plain = [tables.as_comparison(graph, mask, capacity) for mask in given]
    hiding = _hiding(graph, plain, capacity, invisible)
    if not hiding:
        raise Refusal(f"no mask hides a position by more than {-invisible:g}")
    limits = Limits(are_exact=hiding == plain)
    for mask in hiding:
        limits &= limits_of(graph, mask.node, capacity)
    for threshold in filter(None, (limits.window, TUNING.length_step)):
        graph.declare_threshold(threshold)
    call = graph.call
    ends = [high.extreme(graph, aten.max.default) for high in limits.highs]
    end = _folded(graph, aten.minimum.default, ends or [_by_scan(graph, hiding[0], capacity)])
    end = _folded(graph, aten.maximum.default, [end, *(_after(graph, index) for index in kept)])
    start = None
    if limits.window is not None and limits.window <= capacity * TUNING.widest_window:
        starts = [low.extreme(graph, aten.min.default) for low in limits.lows]
        firsts = [call(aten.min.default, index) for index in kept]
        start = _folded(graph, aten.maximum.default, starts)
        start = call(aten.clamp.default, _folded(graph, aten.minimum.default, [start, *firsts]), 0)
    count = call(aten.sub.Tensor, end, start) if start else end

    def spanning(count: Node) -> Shortened:
        span = replace(_span(graph, start, count, capacity), kept=kept)
        return Shortened(span, tuple(replace(m, node=cut(graph, m.node, -1, span)) for m in plain))

    # A row with only very low entries spreads its weight over all columns.
    finite = [m for m in (*plain, *hiding) if m.is_boolean and m.hidden > -math.inf]
    if not finite and all(mask.is_boolean for mask in hiding):
        return spanning(count)
    if limits.are_exact and len(plain) == 1 and positions.shows_first_column(graph, plain[0].node):
        return spanning(count)
    if limits.are_exact and limits.highs:
        adrift = _fully_masked_by_limits(graph, limits, capacity)
    else:
        adrift = _fully_masked_by_scan(graph, spanning(count).masks)
    return spanning(call(aten.masked_fill.Scalar, count, adrift, capacity))


def _hiding(graph: GraphEditor, given: list[Mask], capacity: int, invisible: float) -> list[Mask]:
    """The masks that can take a column out for good. Boolean ones come first."""
    found: list[Mask] = []
    for mask in given:
        if mask.replaces and mask.hidden > invisible:
            found = []  # It may bring back what they hid.
        elif fx.shape(mask.node)[-1:] == (capacity,):
            implied = mask if mask.is_boolean else simplify.implied_by(graph, mask.node) or mask
            if implied.hidden <= invisible and fx.shape(implied.node)[-1:] == (capacity,):
                found.append(implied)
            elif not mask.is_boolean:
                found.append(mask)
    return [mask for mask in found if mask.is_boolean] or found


def _folded(graph: GraphEditor, op: Callable[..., torch.Tensor], nodes: list[Node]) -> Node:
    return reduce(partial(graph.call, op), nodes)


def _after(graph: GraphEditor, index: Node) -> Node:
    return graph.call(aten.add.Scalar, graph.call(aten.max.default, index), 1)


def _span(graph: GraphEditor, start: Node | None, count: Node, capacity: int) -> Span:
    call, step = graph.call, TUNING.length_step
    count = call(aten.bitwise_and.Scalar, call(aten.add.Scalar, count, step - 1), -step)
    count = call(aten.clamp.default, count, 1, capacity)
    length = call(aten.item.default, count)
    graph.promise(length, 1, capacity)
    if start:
        start = call(aten.minimum.default, start, call(aten.rsub.Scalar, count, capacity))
    return Span(length, start)


def _by_scan(graph: GraphEditor, mask: Mask, capacity: int) -> Node:
    call, visible = graph.call, mask.node
    if not mask.is_boolean:  # NaN counts as visible, so that it comes through.
        visible = call(aten.logical_not.default, call(aten.lt.Scalar, mask.node, _INVISIBLE))
    if rows := list(range(len(fx.shape(visible)) - 1)):
        visible = call(aten.any.dims, visible, rows)
    return _after(graph, call(aten.mul.Tensor, call(aten.arange.default, capacity), visible))


def _fully_masked_by_limits(graph: GraphEditor, limits: Limits, capacity: int) -> Node:
    """Whether some row sees nothing."""
    call = graph.call
    high = _folded(graph, aten.minimum.default, [high.each(graph) for high in limits.highs])
    if not limits.lows:
        return call(aten.any.default, call(aten.le.Scalar, high, 0))
    low = _folded(graph, aten.maximum.default, [low.each(graph) for low in limits.lows])
    high, low = call(aten.clamp.default, high, None, capacity), call(aten.clamp.default, low, 0)
    return call(aten.any.default, call(aten.le.Tensor, high, low))


def _fully_masked_by_scan(graph: GraphEditor, given: tuple[Mask, ...]) -> Node:
    call = graph.call
    shown = [m.node if m.is_boolean else call(aten.gt.Scalar, m.node, _VISIBLE) for m in given]
    anchored = call(aten.any.dim, _folded(graph, aten.logical_and.default, shown), -1)
    return call(aten.any.default, call(aten.logical_not.default, anchored))
