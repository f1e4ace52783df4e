"""Lowers one case, runs it on the runtime, and compares it with eager PyTorch."""

import copy
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs._private import tree_leaves
from xnnconfigs.config import Config
from xnnconfigs.errors import unknown
from xnnconfigs.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.pipeline import delegated, planned
from xnnconfigs.refusal import Cause
from xnnconfigs.report.model import Report
from xnnconfigs.testing.case import Case, Inputs
from xnnconfigs.tools import pte

FLOWS = ("transform_and_lower", "prepared", "to_backend", "lower")
TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 1e-1}
_EXTREMES = (0, -0.0, 1e-30, -1e-30, 20, -20, 100, -100, 1e4, -1e4, 1e30, -1e30)
_NOT_FINITE = (math.inf, -math.inf, math.nan)
_INDEXING = ("index", "embedding", "gather", "scatter", "arange")


@dataclass
class Outcome:
    """A lowered case."""

    buffer: bytes
    report: Report
    computed_outside: set[str]
    """The floating-point ops outside the delegate that do more than move or pick data."""

    @cached_property
    def nodes(self) -> Counter[str]:
        """How many XNNPACK nodes of each kind were serialized."""
        graphs = (delegate.graph or {} for delegate in pte.delegates(self.buffer))
        return Counter(pte.kind_of(node) for graph in graphs for node in graph.get("xnodes", []))


class Wrapped(torch.nn.Module):
    """Gives any model the signature `forward(*inputs)`, with an optional step before it."""

    def __init__(self, model: Callable[..., Any], before: Callable[..., Any] | None = None) -> None:
        super().__init__()
        self.model, self.before = model, before

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.model(*(self.before(*inputs) if self.before else inputs))


def as_tuple(inputs: Inputs) -> tuple[torch.Tensor, ...]:
    return (inputs,) if isinstance(inputs, torch.Tensor) else tuple(inputs)


def lowered(program: ExportedProgram, flow: str, options: Mapping[str, Any]) -> Outcome:
    partitioner = ExtendedXnnpackPartitioner(**options)
    if flow not in FLOWS:
        raise ValueError(unknown("flow", flow, FLOWS))
    if flow == "transform_and_lower":
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    elif flow == "lower":
        edge = delegated(program, partitioner)
    else:
        edge = to_edge(partitioner.prepare(program) if flow == "prepared" else program)
        edge = edge.to_backend(partitioner)
    outside = {
        fx.base_name(node)
        for node in edge.exported_program().graph.nodes
        if "." in fx.op_name(node)
        and any(tensor.is_floating_point() for tensor in fx.tensors(node))
        and not _casts_integers(node)
        and not fx.moves_data(node)
        and not fx.base_name(node).startswith(_INDEXING)
    }
    manager = planned(edge, partitioner) if flow == "lower" else edge.to_executorch()
    return Outcome(manager.buffer, partitioner.report, outside)


def _casts_integers(node: torch.fx.Node) -> bool:
    integers = (torch.int64, torch.int32)
    return fx.base_name(node).startswith("_to") and fx.dtype(node.all_input_nodes[0]) in integers


def check(case: Case, config: Config | None, flow: str, options: Mapping[str, Any]) -> Outcome:
    module = Wrapped(copy.deepcopy(case.model)).eval()
    runs = [as_tuple(inputs) for inputs in (case.inputs, *case.more)]
    runs += _extreme_runs(runs[0]) if case.extreme else []
    dynamic = [case.dynamic] if isinstance(case.dynamic, Mapping) else case.dynamic
    shapes = (tuple(dynamic),) if dynamic else None
    program = torch.export.export(module, copy.deepcopy(runs[0]), dynamic_shapes=shapes)
    outcome = lowered(program, flow, {**case.options, **options})
    _compare(outcome.buffer, Wrapped(copy.deepcopy(case.model)).eval(), runs)

    report = outcome.report
    if case.refused:
        reasons = [
            (leftover.cause, leftover.reason)
            for leftover in report.leftovers
            if not config or leftover.config == config.name
        ]
        assert any(
            cause is case.refused if isinstance(case.refused, Cause) else case.refused in reason
            for cause, reason in reasons
        ), f"nothing was refused for {case.refused!r}:\n{report}"
        return outcome
    assert not config or report.fired[config.name], f"{config.name} did not fire:\n{report}"
    stray = set() if case.may_stay is None else outcome.computed_outside - set(case.may_stay)
    assert not stray, f"{sorted(stray)} stayed outside the delegate:\n{report}"
    assert case.delegates in (None, report.delegates), f"not {case.delegates} delegates:\n{report}"
    for kind, count in case.nodes.items():
        assert outcome.nodes[kind] == count, f"not {count} {kind} nodes: {dict(outcome.nodes)}"
    return outcome


def _extreme_runs(example: tuple[torch.Tensor, ...]) -> list[tuple[torch.Tensor, ...]]:
    """Each extreme in turn fills every third element, so that it meets ordinary neighbours."""
    runs = []
    for number in (*_EXTREMES, *_NOT_FINITE):
        first = example[0].clone(memory_format=torch.contiguous_format)
        first.view(-1)[::3] = torch.tensor(number).to(first.dtype)
        runs.append((first, *example[1:]))
    return runs


def _compare(buffer: bytes, eager: torch.nn.Module, runs: list[tuple[torch.Tensor, ...]]) -> None:
    program = Runtime.get().load_program(buffer)
    method = program.load_method("forward")
    for number, inputs in enumerate(runs):
        with torch.no_grad():
            wanted = tree_leaves(eager(*copy.deepcopy(inputs)))
        results = method.execute(list(copy.deepcopy(inputs)))
        for got, expected in zip(results[-len(wanted) :], wanted, strict=True):
            tolerance = TOLERANCES.get(expected.dtype, 1e-4) if expected.is_floating_point() else 0
            torch.testing.assert_close(
                got,
                expected,
                rtol=tolerance,
                atol=tolerance,
                equal_nan=True,
                msg=lambda text, n=number, x=inputs[0]: (  # type: ignore[misc]
                    f"Run {n}, on {x.flatten()[:3].tolist()}..., differs from eager. {text}"
                ),
            )
