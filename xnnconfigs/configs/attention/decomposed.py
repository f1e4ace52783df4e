"""Finds attention that is decomposed into two matmuls with a softmax between them."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TypeGuard

import torch
from torch.fx import Node

from xnnconfigs import GraphEditor, Refusal, fx, match
from xnnconfigs.analysis import masks, matmuls
from xnnconfigs.analysis.axes import reshaped_from
from xnnconfigs.analysis.constants import scalar
from xnnconfigs.configs.attention.call import AttentionCall, Mask
from xnnconfigs.configs.attention.mask import simplify
from xnnconfigs.core.dtypes import FLOATS

aten = torch.ops.aten
_SOFTMAX = (aten.softmax.int, aten._softmax.default, aten.special_softmax.default)
_COPIES = (aten.clone.default, aten._to_copy.default)  # Of another layout, or another dtype.
_MOST_STEPS = 24


@dataclass
class _Scores:
    """What is known of the scores, from their matmul up to some node."""

    q: Node
    k: Node
    path: list[Node]  # The nodes that fusing replaces.
    scale: float = 1.0
    cap: float = 0.0
    masks: list[Mask] = field(default_factory=list)
    sinks: Node | None = None

    @property
    def is_plain(self) -> bool:
        return not (self.cap or self.masks or self.sinks)


def parsed(graph: GraphEditor, node: Node) -> AttentionCall | None:
    """The attention that ends in this matmul, in the axes of its scores."""
    last = matmuls.operands(node)
    if not last or not _is_matrix(node) or graph.value(last.right) is not None:
        return None
    weights = _weights(last.left)
    if not weights:
        return None
    softmax = weights[-1]
    scores = _scores(graph, softmax.all_input_nodes[0], _MOST_STEPS)
    if not scores or graph.value(scores.k) is not None:
        return None
    if (axis := fx.arguments(softmax)["dim"]) not in (-1, len(fx.shape(softmax)) - 1):
        raise Refusal(f"not fused as attention: the softmax is over axis {axis}")
    if sum(map(_drops_last_column, weights)) != bool(scores.sinks):
        return None
    path = [*scores.path, *reversed(weights)]
    if any(user is not node and user not in path for step in path for user in step.users):
        raise Refusal("something else reads its scores or its weights")
    if last.right in path or not matmuls.is_plain(last.left_axes):
        return None
    exact = (torch.float32, None, fx.dtype(node), fx.dtype(scores.path[0]))
    if any(_is_matrix(step) and fx.dtype(step) not in exact for step in path):
        raise Refusal("it rounds its scores or its weights to fewer bits than its operands have")
    v = matmuls.permuted(graph, last.right, last.right_axes)
    for step in weights:
        if factor := _column_factor(step):
            v = _in_float32(graph, aten.mul.Tensor, v, matmuls.transposed(graph, factor))
    call = AttentionCall(scores.q, scores.k, v, scores.scale, tuple(scores.masks), cap=scores.cap)
    return _in_common_axes(graph, replace(call, sinks=scores.sinks), path)


def _is_matrix(node: object) -> TypeGuard[Node]:
    return isinstance(node, Node) and fx.dtype(node) in FLOATS and len(fx.shape(node)) >= 2


def _unchanged(node: Node) -> Node | None:
    """The node's operand, if it only copies it, rounds it, or regroups its leading axes."""
    named = match.call(node, *_COPIES, aten.reshape.default)
    if not named or not _is_matrix(node) or not _is_matrix(named["self"]):
        return None
    return named["self"] if fx.shape(node)[-2:] == fx.shape(named["self"])[-2:] else None


def _drops_last_column(node: Node) -> bool:
    cut = match.call(node, aten.slice.Tensor)
    if not cut or cut["start"] or cut["step"] != 1:
        return False
    *rows, columns = fx.shape(cut["self"])
    return fx.shape(node) == (*rows, columns - 1)


def _column_factor(node: Node) -> Node | None:
    """For `weights * factor`, with one factor for each value, as an int8 cache's scales are."""
    weights, factor = next(match.product(node), (None, None))
    if not (_is_matrix(weights) and _is_matrix(factor)) or fx.shape(weights) != fx.shape(node):
        return None
    return factor if fx.shape(factor)[-2] == 1 and fx.dtype(factor) == fx.dtype(node) else None


def _weights(node: Node) -> list[Node] | None:
    """The nodes from a matmul's left side back to its softmax."""
    path = [node]
    while fx.op(node) not in _SOFTMAX:
        if not (_unchanged(node) or _drops_last_column(node) or _column_factor(node)):
            return None
        node = node.all_input_nodes[0]
        path.append(node)
    if any(map(_column_factor, path)) and any(fx.shape(n) != fx.shape(node) for n in path):
        return None
    return path if _is_matrix(node) else None


def _scores(graph: GraphEditor, node: object, steps: int) -> _Scores | None:
    if not _is_matrix(node) or not steps:
        return None
    if matmuls.operands(node):
        return _first_matmul(graph, node)
    for apply in (_copied, _scaled, _capped, _filled, _biased, _with_sinks, _less_the_largest):
        if found := apply(graph, node, steps - 1):
            found.path.append(node)
            return found
    return None


def _of_same_shape(graph: GraphEditor, operand: object, node: Node, steps: int) -> _Scores | None:
    """The scores in an operand, unless the other operand broadcasts them."""
    is_alike = _is_matrix(operand) and fx.shape(operand) == fx.shape(node)
    found = _scores(graph, operand, steps) if is_alike else None
    return found if found and not found.sinks else None


def _first_matmul(graph: GraphEditor, node: Node) -> _Scores | None:
    matmul = matmuls.operands(node)
    if not matmul or not matmuls.is_plain(matmul.result_axes):
        return None
    k = matmuls.transposed(graph, matmuls.permuted(graph, matmul.right, matmul.right_axes))
    scores = _Scores(matmuls.permuted(graph, matmul.left, matmul.left_axes), k, [node])
    if named := match.call(node, aten.baddbmm.default):
        if not all(isinstance(named[name], int | float) for name in ("alpha", "beta")):
            return None
        scores.scale, bias = named["alpha"], named["self"]
        if named["beta"] not in (0, 1):
            bias = graph.call(aten.mul.Tensor, bias, named["beta"])
        scores.masks += simplify.of(graph, bias) if named["beta"] else ()
    return scores


def _copied(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    return _scores(graph, _unchanged(node), steps)


def _scaled(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    for op, pairs in ((aten.mul, match.product(node)), (aten.div, match.quotient(node))):
        for operand, factor in pairs:
            number = scalar(graph, factor)
            scores = _of_same_shape(graph, operand, node, steps)
            if scores and number is None:
                return _by_tensor(graph, scores, op.Tensor, factor)
            if scores and number is not None and 0 < number < math.inf:
                return _by_number(graph, scores, number if op is aten.mul else 1 / number)
    return None


def _by_number(graph: GraphEditor, scores: _Scores, factor: float) -> _Scores | None:
    if factor > 1 and scores.masks:  # A mask's lowest number could overflow.
        return None
    if scores.cap:
        scores.cap *= factor
    else:
        scores.scale *= factor
    scores.masks = [
        replace(mask, hidden=mask.hidden * factor)
        if mask.is_boolean
        else Mask(graph.call(aten.mul.Tensor, mask.node, factor))
        for mask in scores.masks
    ]
    return scores


def _by_tensor(
    graph: GraphEditor, scores: _Scores, op: Callable[..., object], factor: object
) -> _Scores | None:
    """A factor for each head or query goes into the queries, and one for each key into the keys."""
    if not isinstance(factor, Node) or fx.dtype(factor) != fx.dtype(scores.path[0]):
        return None
    if not scores.is_plain or any(fx.shape(n) != fx.shape(scores.path[0]) for n in scores.path):
        return None
    if fx.shape(factor)[-1:] in ((), (1,)):
        return replace(scores, q=_in_float32(graph, op, scores.q, factor))
    if fx.shape(factor)[-2:-1] == (1,):
        column = graph.call(aten.transpose.int, factor, -1, -2)
        return replace(scores, k=_in_float32(graph, op, scores.k, column))
    return None


def _in_float32(graph: GraphEditor, op: Callable[..., object], x: Node, factor: Node) -> Node:
    """A factor that fits the scores in 16 bits may overflow an operand."""
    return graph.call(op, *(graph.cast(each, torch.float32) for each in (x, factor)))


def _capped(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    scores = _scores(graph, node.args[0], steps) if fx.op(node) is aten.tanh.default else None
    return replace(scores, cap=1.0) if scores and scores.is_plain else None


def _filled(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    for choice in simplify.choices(graph, node):
        if scores := _of_same_shape(graph, choice.shown, node, steps):
            if shown := simplify.lean(graph, choice.condition(graph)):
                scores.masks.append(Mask(shown, choice.hidden, replaces=True))
            return scores
    return None


def _biased(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    terms = [(operand, bias, 1) for operand, bias in match.sum(node)]
    difference = match.call(node, aten.sub.Tensor)
    if difference and difference["alpha"] == 1 and not _largest_of(difference["other"]):
        terms.append((difference["self"], difference["other"], -1))
    for operand, bias, sign in terms:
        is_float = isinstance(bias, Node) and any(t.is_floating_point() for t in fx.tensors(bias))
        scores = _of_same_shape(graph, operand, node, steps) if is_float else None
        if scores and bias not in scores.path:
            bias = bias if sign > 0 else graph.call(aten.neg.default, bias)
            scores.masks += simplify.of(graph, bias)
            return scores
    return None


def _with_sinks(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    joined = match.call(node, aten.cat.default)
    if not joined or len(joined["tensors"]) != 2:
        return None
    operand, sinks = joined["tensors"]
    if joined["dim"] != len(fx.shape(node)) - 1 or fx.shape(sinks)[-1:] != (1,):
        return None
    scores = _scores(graph, operand, steps)
    if not scores or scores.sinks or not _is_matrix(sinks):
        return None
    return replace(scores, sinks=masks.before_broadcast(sinks))


def _largest_of(node: object) -> list[Node] | None:
    """The nodes of `x.max(-1, keepdim=True)`, from x on."""
    if not isinstance(node, Node):
        return None
    picks = fx.op(node) is operator.getitem and node.args[1] == 0
    reduction = node.all_input_nodes[0] if picks else node
    named = match.call(reduction, aten.max.dim if picks else aten.amax.default)
    if not named or not named["keepdim"]:
        return None
    last = len(fx.shape(named["self"])) - 1
    if named["dim"] not in (last, [last]):
        return None
    unread = [user for user in reduction.users if picks and not user.users]
    return [named["self"], reduction, *unread, node]


def _less_the_largest(graph: GraphEditor, node: Node, steps: int) -> _Scores | None:
    """Softmax does this itself, so it counts for nothing if only softmax sees it."""
    named = match.call(node, aten.sub.Tensor)
    largest = _largest_of(named["other"]) if named and named["alpha"] == 1 else None
    if not named or not largest or largest[0] is not named["self"]:
        return None
    reader = node
    while len(reader.users) == 1 and fx.op(next(iter(reader.users))) in _COPIES:
        reader = next(iter(reader.users))
    scores = _scores(graph, named["self"], steps)
    if not scores or any(fx.op(user) not in _SOFTMAX for user in reader.users):
        return None
    scores.path += largest[1:]
    return scores


def _in_common_axes(
    graph: GraphEditor, call: AttentionCall, path: list[Node]
) -> AttentionCall | None:
    """Models that use bmm merge batch and heads for the matmuls, and part them for a mask."""
    leads = {fx.shape(step)[:-2] for step in path if fx.dtype(step) and _is_matrix(step)}
    if len(leads) == 1:
        return call
    merged, *others = sorted(leads, key=len)
    if len(others) > 1 or len(merged) != 1 or len(others[0]) != 2:
        return None
    parted = others[0]

    def apart(x: Node) -> Node | None:
        lead = fx.shape(x)[:-2]
        if len(lead) != 1 or lead == (1,):
            return x
        if lead != merged or fx.is_dynamic(parted[1]):
            return None
        original = reshaped_from(x, (*parted, *fx.shape(x)[-2:]))
        return original or graph.call(aten.unflatten.int, x, 0, [-1, parted[1]])

    # A term of three axes may stand for heads, or for batch and heads merged.
    terms = [*(mask.node for mask in call.masks), *filter(None, [call.sinks])]
    if parted[0] != 1 and any(fx.shape(term)[:-2] == parted[1:] for term in terms):
        return None
    q, k, v = (apart(x) for x in (call.q, call.k, call.v))
    moved = {term: apart(term) for term in terms}
    if not q or not k or not v or None in moved.values():
        return None
    parted_masks = tuple(replace(mask, node=moved[mask.node] or mask.node) for mask in call.masks)
    return replace(call, q=q, k=k, v=v, masks=parted_masks, sinks=call.sinks and moved[call.sinks])
