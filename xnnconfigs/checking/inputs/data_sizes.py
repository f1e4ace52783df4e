"""Searches for inputs that drive each data-dependent size to 0, to 1 and to its bound."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Evaluator, Snapshot
from xnnconfigs.core.sizes import data_symbols, size_of

_HUGE = 1e4


def extreme_inputs(program: Snapshot, sample: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each with a label. It tries uniform inputs, and those with one element or row apart."""
    makers = [n for n in program.graph.nodes if n.meta.get("unbacked_bindings") and _made_size(n)]
    if not makers:
        return
    part = program.up_to(makers)
    wanted = {(n, target) for n in makers for target in (0, 1, fx.size_range(n, _made_size(n))[1])}
    bounds = {target for _, target in wanted if target is not None}
    for index, node in enumerate(part.inputs):
        if not node.users or not isinstance(sample[index], torch.Tensor):
            continue
        for x in _variants(sample[index], bounds):
            inputs = [*sample[:index], x, *sample[index + 1 :]]
            reached = wanted & _sizes(part, makers, inputs)
            wanted -= reached
            if reached:
                maker, size = min(reached)
                yield f"the size {fx.origin(maker, _made_size(maker))[0]} at {size}", inputs


def _made_size(maker: Node) -> Any:
    made = [s for s in maker.meta["unbacked_bindings"] if s.is_integer]
    is_number = isinstance(maker.meta["val"], torch.SymInt)
    return next((s for s in made if is_number or (fx.dtype(maker) and s in fx.shape(maker))), None)


def _sizes(part: Snapshot, makers: list[Node], inputs: list[Any]) -> set[tuple[Node, int]]:
    try:
        with torch.no_grad():
            results = Evaluator(part).call(inputs)
    except (RuntimeError, IndexError, AssertionError):  # The program does not take these.
        return set()
    return {
        (
            maker,
            result.shape[fx.shape(maker).index(_made_size(maker))] if fx.dtype(maker) else result,
        )
        for maker, result in zip(makers, results, strict=True)
        if data_symbols([size_of(_made_size(maker))])
    }


def _variants(x: torch.Tensor, bounds: set[int]) -> Iterator[torch.Tensor]:
    if not x.numel() or x.is_complex():
        return
    if x.dtype == torch.bool:
        levels: list[Any] = [False, True]
    elif x.is_floating_point():
        levels = [0.0, x.min().item(), x.max().item(), -_HUGE, _HUGE]
    else:
        most = torch.iinfo(x.dtype).max
        levels = [0, 1, x.min().item(), x.max().item(), *(n for n in sorted(bounds) if n <= most)]
    levels = list(dict.fromkeys(levels))
    for level in levels:
        yield torch.full_like(x, level)
    ends = list(dict.fromkeys([levels[0], x.min().item(), x.max().item(), levels[-1]]))
    for depth in range(1, x.dim() + 1):  # One sample, one row, and so on down to one element.
        for usual, apart in ((a, b) for a in ends for b in ends if a != b):
            single = torch.full_like(x, usual)
            single[(0,) * depth] = apart
            yield single
