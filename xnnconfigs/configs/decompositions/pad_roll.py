"""Padding modes, roll and repeat_interleave, as slices and concatenations."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import randn
from torch.fx import Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.configs.decompositions.index_runs import picked
from xnnconfigs.configs.samples import between_arithmetic, varying

aten = torch.ops.aten
_PADS = {
    getattr(aten, f"{name}_pad{axes}d").default: mode
    for name, mode in (("reflection", "reflect"), ("replication", "replicate"))
    for axes in (1, 2, 3)
}
_OTHERS = (aten.pad.default, aten.roll.default, aten.repeat_interleave.self_int)


@rewrite(*_PADS, *_OTHERS, phase="decompose")
def fixed_moves(graph: GraphEditor, node: Node) -> Node | None:
    """Turns reflect, replicate and circular padding, roll and repeat_interleave into slices.

    x.roll(2)  ->  cat([x[-2:], x[:-2]])
    """
    named = fx.arguments(node)
    x = named["self"]
    if not fx.shape(x) or 0 in (*fx.shape(x), *fx.shape(node)):
        return None
    if fx.op(node) is aten.roll.default:
        return _rolled(graph, x, named["shifts"], named["dims"])
    if fx.op(node) is aten.repeat_interleave.self_int:
        return _repeated(graph, x, named["repeats"], named["dim"])
    mode = _PADS.get(fx.op(node)) or named["mode"]
    amounts = named.get("pad") or named.get("padding")
    if mode == "constant" or not amounts or any(isinstance(n, Node) for n in amounts):
        return None
    for dim, pair in enumerate(zip(amounts[::2], amounts[1::2], strict=True), 1):
        if any(pair):
            x = _moved(graph, x, -dim, partial(_padded_places, pair, mode))
    return x if x is not named["self"] else None


def _padded_places(amounts: tuple[int, int], mode: str, indices: torch.Tensor) -> torch.Tensor:
    return F.pad(indices.double()[None], amounts, mode)[0].long()


def _rolled(graph: GraphEditor, x: Node, shifts: list[int], dims: list[int]) -> Node | None:
    if any(isinstance(shift, Node) for shift in shifts):
        return None
    if not dims:
        flat = _rolled(graph, graph.call(aten.reshape.default, x, [-1]), shifts, [0])
        return graph.call(aten.reshape.default, flat, list(fx.shape(x)))
    for shift, dim in zip(shifts, dims, strict=True):
        x = _moved(graph, x, dim, partial(torch.roll, shifts=shift))
    return x


def _repeated(graph: GraphEditor, x: Node, repeats: int | Node, dim: int | None) -> Node | None:
    """With fewer dynamic axes, its own decomposition is as good."""
    if isinstance(repeats, Node) or dim is None or sum(map(fx.is_dynamic, fx.shape(x))) < 2:
        return None
    return _moved(graph, x, dim, partial(torch.repeat_interleave, repeats=repeats))


def _moved(
    graph: GraphEditor, x: Node, dim: int, move: Callable[[torch.Tensor], torch.Tensor]
) -> Node:
    """Does to an axis what `move` does to the numbers of its places."""
    dim %= len(fx.shape(x))
    if fx.is_dynamic(size := fx.shape(x)[dim]):
        reason = "XNNPACK cannot count from the end of a dynamic axis"
        advice = "Fix the size of that axis, or pad it with a constant."
        raise Refusal(reason, Cause.DYNAMIC_SHAPE, advice)
    indices = move(torch.arange(size))
    if is_float(x):
        return picked(graph, x, dim, indices.tolist())
    return graph.call(aten.index_select.default, x, dim, graph.constant(indices))


# Cases.


@fixed_moves.cases
def _fixed_moves() -> Iterator[Case]:
    def padded(x: torch.Tensor) -> list[torch.Tensor]:
        return [F.pad(x * 2, (5, 1, 0, 2), mode) for mode in ("reflect", "replicate", "circular")]

    x = randn(2, 3, 6, 7)
    yield Case(padded, x, extreme=True)
    yield Case(lambda x: F.pad(x * 2, (-2, 3, 1, 1, 2, 0), "reflect") * 3, x, traps=False)
    yield Case(between_arithmetic(lambda x: x.roll((-3, 9), (2, 3)).roll(5)), x, traps=False)
    heights = varying(x.shape, (2, 3, 9, 7), (2, 3, 4, 7))
    yield Case(between_arithmetic(lambda x: x.roll(1, 1)), **heights)
    yield Case(padded, refused=Cause.DYNAMIC_SHAPE, **heights)
