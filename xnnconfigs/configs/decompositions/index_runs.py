"""Writes a choice of fixed indices along one axis in slices, flips and joins.

XNNPACK has no gather. Each piece is a node, so the fewer the better.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from xnnconfigs import Cause, GraphEditor, Refusal, fx

aten = torch.ops.aten
_FEW_PIECES = 32
# Beyond a few, a piece must be large enough to outweigh its node's set-up.
_MOST_PIECES, _LEAST_ELEMENTS = 256, 256


@dataclass
class _Run:
    """`start, start + step, ...`"""

    start: int
    step: int = 1
    count: int = 1


def _runs(indices: Sequence[int]) -> list[_Run]:
    runs: list[_Run] = []
    for at, index in enumerate(indices):
        last = runs[-1] if runs else None
        if last and last.count == 1:
            step, following = index - last.start, indices[at + 1 : at + 3]
            goes_on = list(following) == [index + step, index + 2 * step]
            if step in (0, 1) or (step >= -1 and goes_on):
                last.step = step
        if last and index == last.start + last.step * last.count:
            last.count += 1
        else:
            runs.append(_Run(index))
    return runs


def _period(indices: Sequence[int], below: int) -> int | None:
    """The least k for which each place lies one fixed step beyond the place k before it."""
    for period in range(2, min(below, len(indices) // 2 + 1)):
        step = indices[period] - indices[0]
        if step > 0 and all(b - a == step for a, b in zip(indices, indices[period:], strict=False)):
            return period
    return None


def picked(graph: GraphEditor, x: Node, dim: int, indices: Sequence[int]) -> Node:
    """`x.index_select(dim, places)`, for places that count from the front."""
    runs = _runs(indices)
    others = [fx.size_range(x, size)[0] for d, size in enumerate(fx.shape(x)) if d != dim]
    elements = len(indices) * math.prod(others)
    most = max(_FEW_PIECES, min(_MOST_PIECES, elements // _LEAST_ELEMENTS))
    if len(runs) > 2 and (period := _period(indices, min(len(runs), most + 1))):
        return _interleaved(graph, x, dim, indices, period)
    if len(runs) > most:
        advice = "Nothing: so many small pieces would be slower than the fallback."
        raise Refusal(f"its indices fall into {len(runs)} pieces", Cause.COST, advice)
    return _joined(graph, [_piece(graph, x, dim, run) for run in runs], dim)


def _interleaved(
    graph: GraphEditor, x: Node, dim: int, indices: Sequence[int], period: int
) -> Node:
    step, count = indices[period] - indices[0], len(indices) // period
    size = fx.shape(x)[dim]
    if size == period * count and list(indices) == _shuffle(period, count):
        grid = graph.call(aten.unflatten.int, x, dim, [period, count])
        turned = graph.call(aten.transpose.int, grid, dim, dim + 1)
        return graph.call(aten.flatten.using_ints, turned, dim, dim + 1)
    phases = [_piece(graph, x, dim, _Run(start, step, count)) for start in indices[:period]]
    stacked = graph.call(aten.stack.default, phases, dim + 1)
    parts = [graph.call(aten.flatten.using_ints, stacked, dim, dim + 1)]
    parts += [_piece(graph, x, dim, run) for run in _runs(indices[count * period :])]
    return _joined(graph, parts, dim)


def _shuffle(groups: int, width: int) -> list[int]:
    return [group * width + at for at in range(width) for group in range(groups)]


def _piece(graph: GraphEditor, x: Node, dim: int, run: _Run) -> Node:
    last = run.start + run.step * (run.count - 1)
    first, end = min(run.start, last), max(run.start, last) + 1
    piece = graph.call(aten.slice.Tensor, x, dim, first, end, max(run.step, 1))
    if run.step < 0:
        return graph.call(aten.flip.default, piece, [dim])
    if run.step == 0:
        sizes = [run.count if d == dim else -1 for d in range(len(fx.shape(x)))]
        return graph.call(aten.expand.default, piece, sizes)
    return piece


def _joined(graph: GraphEditor, parts: list[Node], dim: int) -> Node:
    if len(parts) == 1:  # A view would alias an input.
        return graph.call(aten.clone.default, parts[0])
    return graph.call(aten.cat.default, parts, dim)
