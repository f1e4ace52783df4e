"""The state of one lowering, from its first rewrite until its delegates are serialized."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import torch
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.compat.kernels import register_quantized_kernels
from xnnconfigs.core.config import Upstream
from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.partition.run import Partition, partitioned
from xnnconfigs.plan.prefixes import shared_slices
from xnnconfigs.plan.writes import writes_in_place
from xnnconfigs.prepare.dynamism import DynamicInputs
from xnnconfigs.prepare.functional import functional_copy
from xnnconfigs.prepare.request import Request
from xnnconfigs.prepare.run import Tally, rewritten
from xnnconfigs.prepare.sharing import StateLedger, share_state
from xnnconfigs.registry.selection import Selection
from xnnconfigs.report import caches, collect, origins, text
from xnnconfigs.report.model import Report
from xnnconfigs.report.quantization import fail_on_stray_quantization
from xnnconfigs.report.strict import Strictness
from xnnconfigs.serialize.backend import delegation_spec
from xnnconfigs.support.constants import Constants


@dataclass(frozen=True)
class Settings:
    """A partitioner's arguments."""

    selection: Selection
    versions: dict[str, str | None]
    request: Request
    strict: list[str] | bool
    per_op: bool
    split_weights: bool
    verbose: bool


class Phase(IntEnum):
    """ExecuTorch takes every method through one phase before it starts the next."""

    PREPARING = 0
    PARTITIONING = 1
    SERIALIZED = 2


class Job:
    def __init__(self, settings: Settings, is_lower: bool = False) -> None:
        self._is_lower = is_lower  # Then our passes finish the program.
        self.report = Report(plugins=dict(settings.versions))
        self.settings = settings
        self._strictness = Strictness(settings.strict)
        self._ledger = StateLedger()
        self._dynamic_inputs = DynamicInputs()
        self._size_names: set[str] = set()
        self._layer_names: set[str] | None = None  # None until a method is prepared.
        self._prepared: list[ExportedProgram] = []
        self._specs: list[DelegationSpec] = []

    @property
    def phase(self) -> Phase:
        if any(spec.backend_id.serialized for spec in self._specs):
            return Phase.SERIALIZED
        return Phase.PARTITIONING if self.report.methods else Phase.PREPARING

    def needs_ops_kept_whole(self, program: ExportedProgram) -> bool:
        """Whether it holds work for an upstream config, which plain `to_edge` would decompose."""
        ops = {op for config in self.settings.selection.active(Upstream) for op in config.ops}
        ops.add(torch.ops.quantized_decomposed.dequantize_per_tensor.default)
        return any(fx.op(node) in ops for node in program.graph.nodes)

    def prepare(self, program: ExportedProgram, keep_whole: bool) -> ExportedProgram:
        """With `keep_whole`, the ops that stock keeps whole stay visible to other partitioners."""
        if any(program is done for done in self._prepared):
            return program
        return self._rewritten(self._copied(program), keep_whole)

    def prepare_together(
        self, programs: Mapping[str, ExportedProgram], keep_whole: bool
    ) -> dict[str, ExportedProgram]:
        """Prepares methods that are to share their buffers."""
        copies = {name: self._copied(program) for name, program in programs.items()}
        share_state(copies)
        self._prepared = [self._rewritten(copy, keep_whole) for copy in copies.values()]
        return dict(zip(copies, self._prepared, strict=True))

    def partition(self, program: ExportedProgram) -> PartitionResult:
        settings = self.settings
        self._prepared = []
        self._dynamic_inputs.check(program)
        result = partitioned(program, settings.selection, settings.per_op, settings.split_weights)
        specs = {tag: delegation_spec(d.nodes[0], tag) for tag, d in result.delegates.items()}
        self._specs += specs.values()

        spared = self._record_caches(program, result)
        missing = origins.PLUGINS.keys() - settings.versions.keys()
        records = collect.records(result.stretches, result.denials.get, spared, missing)
        leftovers = [leftover for record in records for leftover in record.leftovers]
        self.report.methods.append(records)
        self.report.fired.update(result.fired)
        text.publish(self.report)
        if settings.verbose:
            print(self.report, file=sys.stderr)

        self._check_request()
        if any(map(fx.is_quantization, result.outside)):
            fail_on_stray_quantization(leftovers, self.report.near_misses)
            register_quantized_kernels()
        text.warn_of_missing_kernels(leftovers)
        self._strictness.learn_names(program.graph)
        self._strictness.enforce(list(filter(collect.runs_at_all, result.outside)), leftovers)
        return PartitionResult(program, specs)

    def _record_caches(self, program: ExportedProgram, result: Partition) -> set[Node]:
        """Returns the nodes that the finished program runs without a copy of their cache."""
        writes = None
        if self._is_lower:
            writes = writes_in_place(program, (n for each in result.stretches for n in each.nodes))
        constants = Constants(program)
        self.report.caches += caches.records(constants.state, constants.finals, writes)
        inside = {node for each in result.delegates.values() for node in each.nodes}
        return {*(writes or ()), *shared_slices(writes or (), inside)}

    def _copied(self, program: ExportedProgram) -> ExportedProgram:
        self._strictness.learn_names(program.graph)
        for node in program.graph.nodes:
            self._size_names.update(map(str, node.meta.get("unbacked_bindings") or ()))
        self._layer_names = set(self._layer_names or ())
        if self.settings.request.keep_float:
            self._layer_names.update(*map(fx.module_names, program.graph.nodes))
        self._dynamic_inputs.add(program)
        return functional_copy(program)

    def _rewritten(self, functional: ExportedProgram, keep_whole: bool) -> ExportedProgram:
        selection, tally = self.settings.selection, Tally()
        unshielded = selection.kept_whole() if keep_whole else []
        self._ledger.before_rewrites(functional)
        result = rewritten(functional, selection, self.settings.request, unshielded, tally)
        self._ledger.after_rewrites(result)
        self.report.fired.update(tally.fired)
        self.report.near_misses += [collect.near_miss(*miss) for miss in tally.near_misses]
        return result

    def _check_request(self) -> None:
        request = self.settings.request
        if request.quantize and self._layer_names is None:
            raise InputError("quantize needs a flow that rewrites. Call prepare() before to_edge.")
        request.check_layers(self._layer_names or set())
        bounds = request.size_bounds
        if isinstance(bounds, Mapping) and (missing := set(bounds) - self._size_names):
            known = ", ".join(sorted(self._size_names)) or "none"
            raise InputError(f"{unknown('size', min(missing), ())} The program's are: {known}.")


def require_program(program: object) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"Expected a program from torch.export, not {type(program).__name__}.")
