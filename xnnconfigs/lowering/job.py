"""The state of one lowering, from its first rewrite until its delegates are serialized."""

import sys
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.claims.constants import Constants
from xnnconfigs.compat.kernels import register_quantized_kernels
from xnnconfigs.core import marks
from xnnconfigs.core.config import Upstream
from xnnconfigs.core.errors import InputError, LoweringError, unknown
from xnnconfigs.core.text import printable
from xnnconfigs.lowering.memory.prefixes import shared_slices
from xnnconfigs.lowering.memory.writes import writes_in_place
from xnnconfigs.lowering.options import Options
from xnnconfigs.lowering.partition.run import Partition, partitioned
from xnnconfigs.lowering.prepare.dynamism import DynamicInputs
from xnnconfigs.lowering.prepare.functional import functional_copy
from xnnconfigs.lowering.prepare.quantizing import Quantizer
from xnnconfigs.lowering.prepare.reserving import reserve
from xnnconfigs.lowering.prepare.run import Tally, rewritten
from xnnconfigs.lowering.prepare.sharing import StateLedger, share_state
from xnnconfigs.lowering.prepare.state import require_results_apart
from xnnconfigs.lowering.serialize.backend import delegation_spec
from xnnconfigs.report import caches, collect, origins, text, weights
from xnnconfigs.report.model import Report
from xnnconfigs.report.quantization import fail_on_stray_quantization, warn_of_float8
from xnnconfigs.report.strict import Strictness


class Stage(IntEnum):
    """ExecuTorch takes every method through one stage before it starts the next."""

    PREPARING = 0
    PARTITIONING = 1
    SERIALIZED = 2


class Job:
    def __init__(
        self,
        options: Options,
        is_lower: bool = False,
        holds_out: bool = False,
        progress: Callable[[str], object] = lambda step: None,
    ) -> None:
        self._is_lower = is_lower  # Then our passes finish the program.
        self.report = Report(plugins=dict(options.versions))
        self.options = options
        self.originals: dict[str, Snapshot] = {}
        """In `lower`, each method before any rewrite."""
        self.thresholds: set[int] = set()
        self._quantizer = Quantizer(
            options.request, options.selection, is_lower, holds_out, progress
        )
        self.plan = self._quantizer.plan
        self._strictness = Strictness(options.strict)
        self._ledger = StateLedger()
        self._dynamic_inputs = DynamicInputs()
        self._size_names: set[str] = set()
        self._module_names: set[str] = set()
        self._prepared: list[ExportedProgram] = []
        self._specs: list[DelegationSpec] = []

    @property
    def stage(self) -> Stage:
        if any(spec.backend_id.serialized for spec in self._specs):
            return Stage.SERIALIZED
        return Stage.PARTITIONING if self.report.methods else Stage.PREPARING

    def needs_ops_kept_whole(self, program: ExportedProgram) -> bool:
        """Whether it holds work for an upstream config, which plain `to_edge` would decompose."""
        ops = {op for config in self.options.selection.active(Upstream) for op in config.ops}
        ops.add(torch.ops.quantized_decomposed.dequantize_per_tensor.default)
        return any(fx.op(node) in ops for node in program.graph.nodes)

    def prepare(self, program: ExportedProgram, keep_whole: bool) -> ExportedProgram:
        """With `keep_whole`, the ops that stock keeps whole stay visible to other partitioners."""
        if self._is_lower and self._prepared:  # An earlier partitioner may have made a copy.
            return program
        return self._rewritten({None: self._copied(program)}, keep_whole)[0]

    def prepare_together(
        self,
        programs: Mapping[str, ExportedProgram],
        keep_whole: bool,
        earlier: Sequence[Partitioner] = (),
    ) -> dict[str, ExportedProgram]:
        """Prepares methods that are to share their buffers, and leaves `earlier` their part."""
        self.options.request.samples.check_methods(programs)
        copies = {name: self._copied(program) for name, program in programs.items()}
        self.originals = {name: Snapshot.of(copy) for name, copy in copies.items()}
        for copy in copies.values() if earlier else ():
            reserve(copy, earlier)
        share_state(copies)
        self._prepared = self._rewritten(copies, keep_whole)
        return dict(zip(copies, self._prepared, strict=True))

    def partition(self, program: ExportedProgram) -> PartitionResult:
        options = self.options
        self._prepared = []
        self._dynamic_inputs.check(program)
        self._check_request(program)
        _refuse_while_loops(program)
        require_results_apart(program)
        result = partitioned(program, options.selection, options.per_op, options.split_weights)
        specs = {tag: delegation_spec(d.nodes[0], tag) for tag, d in result.delegates.items()}
        self._specs += specs.values()

        spared = self._record_caches(program, result)
        missing = origins.PLUGINS.keys() - options.versions.keys()
        records = collect.records(result.stretches, result.denials.get, spared, missing)
        leftovers = [leftover for record in records for leftover in record.leftovers]
        self.report.methods.append(records)
        if not self._is_lower:
            self.report.notes += collect.taken_from_earlier_partitioners(program)
        self.report.fired.update(result.fired)
        text.publish(self.report)
        if options.verbose:
            print(self.report, file=sys.stderr)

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
        _refuse_while_loops(program)
        self._strictness.learn_names(program.graph)
        for node in program.graph.nodes:
            self._size_names.update(map(str, node.meta.get("unbacked_bindings") or ()))
        if self.options.request.recipe:
            self._module_names.update(*map(fx.module_names, program.graph.nodes))
        self._dynamic_inputs.add(program)
        return functional_copy(program)

    def _rewritten(
        self, functional: Mapping[Any, ExportedProgram], keep_whole: bool
    ) -> list[ExportedProgram]:
        selection, request, tally = self.options.selection, self.options.request, Tally()
        unshielded = selection.kept_whole() if keep_whole else []
        for program in functional.values():
            warn_of_float8(program)
            self._ledger.before_rewrites(program)
        results = rewritten(functional, selection, request, self._quantizer, unshielded, tally)
        for program in results:
            self._ledger.after_rewrites(program)
        self.report.fired.update(tally.fired)
        self.report.near_misses += [collect.near_miss(*miss) for miss in tally.near_misses]
        self.report.weights = weights.records(self.plan)
        self.thresholds |= tally.thresholds
        if self._is_lower:  # No method is still to come, so a slip need not wait for the partition.
            request.recipe.check_names(self._module_names, self._quantizer.layer_names)
        return results

    def _check_request(self, program: ExportedProgram) -> None:
        request = self.options.request
        calls = [node for node in program.graph.nodes if node.op == "call_function"]
        is_prepared = self.plan.methods and (not calls or any(map(marks.QUANTIZED.of, calls)))
        if request.recipe and not is_prepared and self._quantizer.is_in_charge:
            raise InputError(
                "quantize needs a flow that rewrites. Call prepare() on this program first."
            )
        request.recipe.check_names(self._module_names, self._quantizer.layer_names)
        if request.samples and not any(method.calls for method in self.plan.methods):
            raise InputError("calibration holds no samples that fit the inputs of any method.")
        bounds = request.size_bounds
        if isinstance(bounds, Mapping) and (missing := set(bounds) - self._size_names):
            known = ", ".join(sorted(self._size_names)) or "none"
            raise InputError(f"{unknown('size', min(missing), ())} The program's are: {known}.")


def _refuse_while_loops(program: ExportedProgram) -> None:
    for graph in fx.graphs(program):
        for loop in graph.find_nodes(op="call_function", target=torch.ops.higher_order.while_loop):
            raise LoweringError(
                printable(
                    f"ExecuTorch cannot run the while_loop at {fx.source_line(loop) or loop}. "
                )
                + "Export its body as a method and loop in the app, or write it as a scan over "
                "the most rounds that it can take."
            )


def require_program(program: object) -> None:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"Expected a program from torch.export, not {type(program).__name__}.")
