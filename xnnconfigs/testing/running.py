"""Lowers one case, runs it on the runtime, and compares it with eager PyTorch."""

import copy
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from executorch.exir import to_edge, to_edge_transform_and_lower
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core.case import Case
from xnnconfigs.core.config import Config, names
from xnnconfigs.core.errors import unknown
from xnnconfigs.core.refusal import Cause
from xnnconfigs.pipeline import build
from xnnconfigs.pipeline.partitioner import ExtendedXnnpackPartitioner, request_for
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.report.model import Leftover, NearMiss, Report
from xnnconfigs.runtime import pte
from xnnconfigs.testing.comparing import compare
from xnnconfigs.testing.models import as_tuple, fresh

FLOWS = ("transform_and_lower", "prepared", "to_backend", "lower")
_EXTREMES = (0, -0.0, 1e-30, -1e-30, 20, -20, 100, -100, 1e4, -1e4, 1e30, -1e30)
_NOT_FINITE = (math.inf, -math.inf, math.nan)
aten = torch.ops.aten
_PICKS = (
    *(aten.index.Tensor, aten.index_select.default, aten.embedding.default, aten.gather.default),
    *(aten.index_put.default, aten.index_copy.default, aten.arange.start_step),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
)


@dataclass
class LoweredCase:
    """A lowered case."""

    buffer: bytes
    """The .pte."""
    report: Report
    """The partitioner's report."""
    computed_outside: set[str]
    """The floating-point ops outside the delegate that do more than move or pick data."""

    @cached_property
    def nodes(self) -> Counter[str]:
        """How many XNNPACK nodes of each kind were serialized."""
        graphs = (delegate.graph or {} for delegate in pte.delegates(self.buffer))
        return Counter(pte.kind_of(node) for graph in graphs for node in graph.get("xnodes", []))


def lower_in_flow(program: ExportedProgram, flow: str, options: Mapping[str, Any]) -> LoweredCase:
    partitioner = ExtendedXnnpackPartitioner(**options)
    request = request_for(partitioner, program)
    if flow not in FLOWS:
        raise ValueError(unknown("flow", flow, FLOWS))
    if flow == "transform_and_lower":
        edge = to_edge_transform_and_lower(program, partitioner=[partitioner])
    elif flow == "lower":
        start = build.delegate(request, build.prepare(request))
        edge = start.edge
    else:
        edge = to_edge(partitioner.prepare(program) if flow == "prepared" else program)
        edge = edge.to_backend(partitioner)
    nodes = (node for name in edge.methods for node in edge.exported_program(name).graph.nodes)
    outside = {fx.base_name(node) for node in filter(_computes, nodes)}
    manager = build.finish(request, start) if flow == "lower" else edge.to_executorch()
    return LoweredCase(manager.buffer, partitioner.report, outside)


def _computes(node: torch.fx.Node) -> bool:
    """Whether a node does more than move, pick or convert to floating-point numbers."""
    floats = any(tensor.is_floating_point() for tensor in fx.tensors(node))
    if not floats or not isinstance(fx.op(node), OpOverload):
        return False
    if fx.op(node) in fx.CASTS and fx.dtype(node.all_input_nodes[0]) in (torch.int64, torch.int32):
        return False
    return not fx.moves_data(node) and fx.op(node) not in _PICKS


def check(
    case: Case, config: Config | None, flow: str, options: Mapping[str, Any], cpu: str | None = None
) -> LoweredCase:
    runs = [as_tuple(inputs) for inputs in (case.inputs, *case.more)]
    if case.extreme:
        runs += _extreme_runs(runs[0])
    dynamic = [case.dynamic] if isinstance(case.dynamic, Mapping) else case.dynamic
    shapes = (tuple(dynamic),) if dynamic else None
    program = torch.export.export(fresh(case.model), copy.deepcopy(runs[0]), dynamic_shapes=shapes)
    options = {**case.options, **options}
    outcome = lower_in_flow(program, flow, options)
    compare(outcome.buffer, fresh(case.model), runs, cpu, case.max_loss)

    report = outcome.report
    refusals: list[Leftover | NearMiss] = [*report.leftovers, *report.near_misses]
    failed = [each.config for each in refusals if each.reason.startswith("it raised")]
    assert not failed, f"{failed[0]} raised:\n{report}"
    if case.refused and config and (others := _stepped_in(config, report, options)):
        disabled = [*names(options.get("disable")), *others]
        return check(case, config, flow, {**options, "disable": disabled}, cpu)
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


def _stepped_in(config: Config, report: Report, options: Mapping[str, Any]) -> list[str]:
    """Returns the built-ins that have taken an op which a plugin's lowering has refused."""
    known = options["registry"].configs if "registry" in options else []
    built_in = [each for each in known if each.plugin == BUILTIN and each.kind == "lowering"]
    if config.kind != "lowering" or any(each.body is config.body for each in built_in):
        return []
    return [x.name for x in built_in if report.fired[x.name] and set(x.ops) & set(config.ops)]


def _extreme_runs(example: tuple[torch.Tensor, ...]) -> list[tuple[torch.Tensor, ...]]:
    """Each extreme in turn fills every third element, so that it meets ordinary neighbours."""
    runs = []
    for number in (*_EXTREMES, *_NOT_FINITE):
        first = example[0].clone(memory_format=torch.contiguous_format)
        first.view(-1)[::3] = torch.tensor(number).to(first.dtype)
        runs.append((first, *example[1:]))
    return runs
