"""Makes up the calls that take a program to its boundaries, from one example."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import inputs
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.checking.inputs.data_sizes import extreme_inputs
from xnnconfigs.checking.inputs.positions import Positions, longest_state_axis, positions_of
from xnnconfigs.checking.inputs.spans import Route
from xnnconfigs.core.sizes import LARGEST

_SHIFTS = (*fx.WRITES, torch.ops.aten.cat.default, torch.ops.aten.roll.default)
Labelled = Iterator[tuple[str, list[Any]]]


@dataclass(frozen=True)
class Effort:
    calls: int
    """The most for one pass over the positions."""
    positions: int
    """With a larger capacity, the positions between the thresholds are left out."""
    sizes: int
    """The most for data-dependent sizes."""
    further_calls: int
    """The most for a stateful program that is given no positions."""


FULL, SHORT = Effort(300, 2**16, 24, 1030), Effort(20, 128, 3, 134)


def walk(
    program: ExportedProgram,
    snapshot: Snapshot,
    sample: list[Any],
    thresholds: Collection[int],
    effort: Effort,
) -> Labelled:
    """`thresholds` are those that the rewrites relied on."""
    yield from inputs.range_ends(program, sample)
    yield from islice(extreme_inputs(snapshot, sample), effort.sizes)
    positions, generator = positions_of(snapshot), torch.Generator().manual_seed(0)
    if positions.inputs:
        for label, call in _along(program, sample, positions, thresholds, effort):
            given = zip(snapshot.inputs, call, strict=True)
            varied = [_varied(node, x, generator) for node, x in given]
            yield label, [call[at] if at in positions.inputs else x for at, x in enumerate(varied)]
    elif snapshot.updated:
        for number in range(min(_memory_of(snapshot), effort.further_calls)):
            given = zip(snapshot.inputs, sample, strict=True)
            yield f"further call {number + 1}", [_varied(node, x, generator) for node, x in given]


def _memory_of(snapshot: Snapshot) -> int:
    """After how many calls a write is read at the latest: it may pass along buffers."""
    state = snapshot.reached_from(lambda node: node in snapshot.updated.values())
    moves = any(fx.op(node) in _SHIFTS for node in state)
    return len(snapshot.updated) + 1 + (longest_state_axis(snapshot) if moves else 0)


def _along(
    program: ExportedProgram,
    sample: list[Any],
    positions: Positions,
    thresholds: Collection[int],
    effort: Effort,
) -> Labelled:
    now = inputs.symbol_values(program, sample)
    count = positions.count
    if count in now:
        bounds = program.range_constraints[count]
        shortest, longest = max(int(bounds.lower), 1), int(bounds.upper)
        longest = min(longest if bounds.upper < LARGEST else now[count], positions.capacity)
    else:
        tensors = [sample[at] for at in positions.inputs if isinstance(sample[at], torch.Tensor)]
        spread = max((int(x.max() - x.min()) + 1 for x in tensors if x.numel()), default=1)
        shortest = longest = max(spread, 1 if fx.is_dynamic(count) else count)
    route = Route(positions.capacity, {*thresholds, *positions.thresholds}, shortest, longest)
    first = route.first_pass(effort.calls, effort.positions)
    second = route.second_pass(effort.positions)[: effort.calls // 4]
    for suffix, spans in (("", first), (", again", second)):
        for span in spans:
            call = inputs.resized(program, sample, {count: len(span)} if count in now else {})
            for at in positions.inputs:
                x = call[at]
                if not isinstance(x, torch.Tensor):
                    call[at] = span.start
                elif x.numel():
                    call[at] = x - x.min() + span.start
            yield f"positions {span.start}:{span.stop}{suffix}", call


def _varied(node: Node, x: Any, generator: torch.Generator) -> Any:
    """Other values of the same kind, since equal keys would hide a wrong mask."""
    if not isinstance(x, torch.Tensor) or not x.numel():
        return x
    lookups = [user for user in node.users if fx.op(user) is torch.ops.aten.embedding.default]
    if lookups and not x.is_floating_point():
        rows = min(fx.shape(lookup.all_input_nodes[0])[0] for lookup in lookups)
        return torch.randint(rows, x.shape, generator=generator, dtype=x.dtype)
    if not x.is_floating_point():
        return x
    if x.min() == x.max():
        return torch.randn(x.shape, generator=generator).to(x.dtype)
    shuffled = x.flatten()[torch.randperm(x.numel(), generator=generator)].view(x.shape)
    return shuffled * (1 - torch.rand(x.shape, generator=generator) / 2).to(x.dtype)
