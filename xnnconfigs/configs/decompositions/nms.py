"""Non-maximum suppression, for which the runtime has no kernel."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.compat.assertions import NMS
from xnnconfigs.configs.decompositions.sort import stably_sorted, with_last
from xnnconfigs.configs.samples import values_only
from xnnconfigs.core.errors import LoweringError
from xnnconfigs.core.sizes import LEAST_BOUND

aten = torch.ops.aten
_TINY = 1e-37
_FIRST_BOXES, _GROWTH = 128, 4


@rewrite(phase="canonicalize")
def nms_count(graph: GraphEditor, node: Node) -> Node | None:
    """Lets nms keep no box. torchvision's trace claims at least two, which rewrites would trust.

    nms(boxes, scores)  ->  kept[nonzero(kept >= 0)]
    """
    if str(fx.op(node)) != NMS:
        return None
    call, most = graph.call, max(_most_boxes(graph, node.all_input_nodes[1]), LEAST_BOUND)
    kept = call(fx.op(node), *node.args, **node.kwargs)
    found = call(aten.nonzero.default, call(aten.ge.Scalar, kept, 0))
    found.meta.setdefault("custom", node.meta.get("custom", {}))
    graph.promise(found, most=most, symbol=fx.shape(found)[0])
    return call(aten.index.Tensor, kept, [call(aten.reshape.default, found, [-1])])


def _most_boxes(graph: GraphEditor, scores: Node) -> int:
    if fx.size_range(scores, fx.shape(scores)[0])[1] is None:
        graph.refresh_sizes()  # They may be what an earlier nms has kept.
    most = fx.size_range(scores, fx.shape(scores)[0])[1]
    if most is None:
        raise LoweringError(
            "Cannot plan nms: the number of its boxes has no bound. Give that axis a maximum, "
            "or pass size_bounds."
        )
    return most


@rewrite(phase="decompose")
def nms(graph: GraphEditor, node: Node) -> Node | None:
    """Computes torchvision's nms and batched_nms as a loop with one step for each box.

        nms(boxes, scores)  ->  the boxes by score, their overlaps, and a scan that strikes out

    Select the boxes by a score threshold first, and the cost follows the number that pass.
    """
    if str(fx.op(node)) != NMS:
        return None
    call, (boxes, scores, threshold) = graph.call, fx.arguments(node).values()
    most = _most_boxes(graph, scores)
    # A last box with no area is added, since the runtime's topk and scan fail on nothing.
    _, order = stably_sorted(graph, with_last(graph, scores, 0, True), 0, True)
    nothing = graph.constant(torch.zeros(1, 4))
    padded = _without_broken(
        graph, call(aten.cat.default, [graph.cast(boxes, torch.float32), nothing])
    )
    ranked = call(aten.index_select.default, padded, 0, order)
    count = call(aten.sym_size.int, order, 0) if fx.is_dynamic(fx.shape(order)[0]) else most + 1
    kept = _kept(graph, ranked, count, most + 1, _in_float32(threshold))
    flags = call(aten.index_select.default, kept, 0, call(aten.arange.default, count))
    is_real = call(aten.lt.Scalar, order, graph.size(scores, 0))
    flags = call(aten.logical_and.default, flags, is_real)
    if most + 1 < LEAST_BOUND:
        flags = call(aten.constant_pad_nd.default, flags, [0, LEAST_BOUND - most - 1])
    found = call(aten.nonzero.default, flags)
    found.meta.setdefault("custom", node.meta.get("custom", {}))
    return call(aten.index_select.default, order, 0, call(aten.reshape.default, found, [-1]))


def _without_broken(graph: GraphEditor, boxes: Node) -> Node:
    """A box whose area is NaN or infinite suppresses none, as one with no area does."""
    call = graph.call
    starts, ends = (call(aten.slice.Tensor, boxes, 1, at, at + 2) for at in (0, 2))
    sides = call(aten.sub.Tensor, ends, starts)
    area = call(aten.mul.Tensor, *(call(aten.slice.Tensor, sides, 1, at, at + 1) for at in (0, 1)))
    is_finite = call(aten.lt.Scalar, call(aten.abs.default, area), math.inf)
    return call(aten.masked_fill.Scalar, boxes, call(aten.logical_not.default, is_finite), 0)


def _in_float32(threshold: float) -> float:
    """torchvision compares in float64, so it is rounded down: 0.6 lies below float32's 0.6."""
    nearest = torch.tensor(threshold, dtype=torch.float32)
    return (nearest.nextafter(nearest - 1) if nearest.item() > threshold else nearest).item()


def _kept(graph: GraphEditor, ranked: Node, count: int | Node, most: int, threshold: float) -> Node:
    """1 for each box that is kept, else 0, in a list of fixed length.

    A loop's operands must have fixed sizes. So that few boxes cost little, there is one loop for
    the first 128, one for those up to 512, and so on. Each takes one step at least.
    """
    call, start, kept = graph.call, 0, graph.constant(torch.zeros(1))
    total = call(aten.scalar_tensor.default, count, dtype=torch.int64)
    last = call(aten.sub.Tensor, total, 1)
    while start < most:
        end = max(min(max(_GROWTH * start, _FIRST_BOXES), most), start + LEAST_BOUND)
        slots = call(aten.minimum.default, call(aten.arange.default, end), last)
        boxes = call(aten.index_select.default, ranked, 0, slots)
        steps: int | Node = end - start
        if isinstance(count, Node):
            left = call(aten.clamp.default, call(aten.sub.Tensor, total, start), 1, end - start)
            graph.promise(steps := call(aten.item.default, left), 1, end - start)
        ranks = call(aten.add.Tensor, call(aten.arange.default, steps), start)
        kept = call(aten.constant_pad_nd.default, kept, [0, end - fx.shape(kept)[0]])
        sides = [call(aten.select.int, boxes, 1, side) for side in range(4)]
        (kept,) = graph.scan(partial(_step, threshold), [kept], [ranks], [boxes, *sides])
        start = end
    return kept


def _step(
    threshold: float, kept: Tensor, rank: Tensor, boxes: Tensor, *sides: Tensor
) -> list[Tensor]:
    """Keeps one box unless it overlaps one that was kept before."""
    left, top, right, bottom = sides
    box = boxes.index_select(0, rank.view(1))[0]
    widths = (right.minimum(box[2]) - left.maximum(box[0])).clamp(min=0)
    heights = (bottom.minimum(box[3]) - top.maximum(box[1])).clamp(min=0)
    shared, area = widths * heights, (box[2] - box[0]) * (box[3] - box[1])
    unions = (area + (right - left) * (bottom - top) - shared).clamp(min=_TINY)
    overlaps = (shared / unions - threshold).clamp(0, 1).ceil()
    rivals = (overlaps * kept).sum(0, True)
    return [kept.index_put([rank.view(1)], 1 - rivals.clamp(max=1))]


# Cases.


@nms_count.cases
def _nms_count() -> Iterator[Case]:
    from torchvision import ops

    def best_of_the_rest(boxes: Tensor, scores: Tensor) -> Tensor:
        boxes, scores = boxes[scores > 0], scores[scores > 0]
        kept = ops.nms(boxes, scores, 0.6)
        return boxes[kept[ops.nms(boxes[kept], scores[kept], 0.2)]][1:3]

    boxes = torch.arange(6.0)[:, None] + torch.tensor([0, 0, 3, 3])
    scores = torch.arange(6.0)
    yield values_only(best_of_the_rest, (boxes, scores))
    yield values_only(best_of_the_rest, (boxes, scores), more=[(boxes, -scores)])


@nms.cases
def _nms() -> Iterator[Case]:
    from torchvision import ops

    def scene(least_score: float) -> tuple[Tensor, Tensor]:
        corners = torch.rand(140, 2) * 10
        boxes = torch.cat([corners, corners + 3 + torch.rand(140, 2) * 4], 1)
        return boxes, (torch.rand(140) * 8).round() / 8 + least_score

    def above_threshold(boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.nms(boxes[scores > 0.5], scores[scores > 0.5], 0.3)

    def by_class(boxes: Tensor, scores: Tensor) -> Tensor:
        return ops.batched_nms(boxes, scores, torch.arange(140) % 3, 0.3)

    for model in (above_threshold, by_class):
        yield values_only(model, scene(0), more=[scene(-1), scene(1), scene(-0.4)])
