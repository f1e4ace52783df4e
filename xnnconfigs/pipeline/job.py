"""The state of one lowering, from its first rewrite until its delegates are serialized."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.control_flow import WHILE_LOOP, control_flow_in, described, nested_in
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.program_state import Constants
from xnnconfigs.checking.checker import Stages
from xnnconfigs.claims.support import SupportChecker
from xnnconfigs.compat.kernels import register_quantized_kernels
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core import marks
from xnnconfigs.core.config import TechniqueConfig, Upstream
from xnnconfigs.core.dtypes import HALVES
from xnnconfigs.core.errors import InputError, LoweringError, printable, unknown
from xnnconfigs.core.process import torch_defaults
from xnnconfigs.core.progress import Progress, silent
from xnnconfigs.core.routine import Linking, regions_of
from xnnconfigs.pipeline.memory.prefixes import shared_slices
from xnnconfigs.pipeline.memory.writes import writes_in_place
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.outline.outliner import Outliner
from xnnconfigs.pipeline.partition.run import Partition, partition
from xnnconfigs.pipeline.prepare.dynamism import DynamicInputs
from xnnconfigs.pipeline.prepare.functional import functional_copy
from xnnconfigs.pipeline.prepare.quantizing import Quantizer
from xnnconfigs.pipeline.prepare.reserving import reserve
from xnnconfigs.pipeline.prepare.run import RewriteLog, run_rewrites
from xnnconfigs.pipeline.prepare.sharing import StateLedger, share_state
from xnnconfigs.pipeline.prepare.state import require_results_apart
from xnnconfigs.pipeline.serialize.backend import delegation_spec
from xnnconfigs.quantization.mixed_precision.budget import NO_BUDGET, Budget
from xnnconfigs.quantization.plan import Plan
from xnnconfigs.report import caches, collect, origins, text, weights
from xnnconfigs.report.model import Report, Stretch
from xnnconfigs.report.quantization import fail_on_stray_quantization, warn_of_float8
from xnnconfigs.report.strict import Strictness

_NEEDS_LOWER = "only xnnconfigs.lower and xnnconfigs.recipe can lower them by themselves"
KeptWhole = tuple[list[OpOverload], Callable[[Node], bool] | None]


class Job:
    """Its steps are `prepare` or `prepare_together`, and then `partition` for each method."""

    def __init__(
        self,
        options: Options,
        progress: Progress = silent,
        budget: Budget = NO_BUDGET,
        outliner: Outliner | None = None,
        linking: Linking | None = None,
    ) -> None:
        self.outliner = outliner or Outliner(obstacle=_NEEDS_LOWER)
        self.methods: list[str] = []
        self._unpartitioned: list[str] = []  # ExecuTorch does not say which program it shows us.
        self.options = options
        versions = {plugin.name: plugin.version for plugin in options.registry.plugins}
        self.report = Report(plugins=versions)
        self.thresholds: set[int] = set()
        self._exported: dict[str, Snapshot] = {}
        self._quantizer = Quantizer(
            options.settings, options.selection, budget, progress, linking or Linking()
        )
        self._strictness = Strictness(options.strict)
        self._ledger = StateLedger()
        self._dynamic_inputs = DynamicInputs()
        self._size_names: set[str] = set()
        self._module_names: set[str] = set()
        self._specs: list[DelegationSpec] = []

    @property
    def plan(self) -> Plan:
        return self._quantizer.plan

    @property
    def has_serialized(self) -> bool:
        return any(spec.backend_id.serialized for spec in self._specs)

    @property
    def stages(self) -> Stages:
        """After `prepare_together`."""
        after = {str(m.name): snapshot for m, snapshot in self._quantizer.quantized.items()}
        before = {str(m.name): m.model for m in self._quantizer.quantized}
        routines, names = self._quantizer.routines, self.methods if after else []
        floats, quantized = (
            {name: Snapshot.of_method(name, routines, regions) for name in names}
            for regions in (before, after)
        )
        return Stages(self._exported, floats, quantized)

    @property
    def latest_stages(self) -> Stages:
        """After `prepare`, for that program alone."""
        *_, (method, quantized) = self._quantizer.quantized.items()
        return Stages({"forward": method.model}, {"forward": method.model}, {"forward": quantized})

    @property
    def has_narrow_weights(self) -> bool:
        """Whether the programs came quantized already, or in 16 bits."""
        nodes = (node for method in self._exported.values() for node in method.nodes)
        narrow = (torch.int8, torch.uint8, *HALVES)
        stored = (x for method in self._exported.values() for x in method.stored.values())
        has_narrow = any(getattr(x, "dtype", None) in narrow for x in stored)
        return has_narrow or any(map(fx.is_quantization, nodes))

    def needs_ops_kept_whole(self, program: ExportedProgram) -> bool:
        """Whether it holds work for an upstream config, which plain `to_edge` would decompose."""
        ops = {op for config in self.options.selection.active(Upstream) for op in config.ops}
        ops.add(torch.ops.quantized_decomposed.dequantize_per_tensor.default)
        return any(fx.op(node) in ops for graph in fx.graphs(program) for node in graph.nodes)

    @torch_defaults()
    def prepare(self, program: ExportedProgram, keep_whole: bool) -> ExportedProgram:
        """With `keep_whole`, the ops that stock keeps whole stay visible to other partitioners."""
        return self._rewritten({None: self._copied(program)}, keep_whole)[None]

    def prepare_together(
        self,
        programs: Mapping[str, ExportedProgram],
        methods: Sequence[str],
        keep_whole: bool,
        earlier: Sequence[Partitioner],
        may_share_buffers: bool,
    ) -> dict[str, ExportedProgram]:
        """Prepares all methods of a file, and leaves `earlier` their part.

        It returns the regions of a method with branches or loops in place of that method.
        """
        settings = self.options.settings
        settings.samples.check_methods(programs)
        copies = {name: self._copied(program) for name, program in programs.items()}
        snapshots = {name: Snapshot.of(copy) for name, copy in copies.items()}
        self.methods, routines = list(methods), dict(self.outliner.routines)
        self._exported = {name: Snapshot.of_method(name, routines, snapshots) for name in methods}
        for copy in copies.values() if earlier else ():
            reserve(copy, earlier)
        share_state(copies, may_share_buffers or bool(routines))
        results = self._rewritten(copies, keep_whole)
        settings.quantization.check_names(self._module_names, self._quantizer.layer_names)
        self._unpartitioned = list(results)
        return results

    @torch_defaults()
    def ops_to_not_decompose(self, program: ExportedProgram) -> KeptWhole:
        selection = self.options.selection
        support, kept = (
            SupportChecker(selection, program, Constants(program)),
            selection.kept_whole(),
        )

        def is_taken(node: Node) -> bool:
            return node.graph is program.graph and fx.op(node) in kept and support.accepts(node)

        present = [n for graph in fx.graphs(program) for n in graph.nodes if n.target in kept]
        present = [node for node in present if not fx.is_quantization(node)]
        ops = list(dict.fromkeys(node.target for node in present))
        # Without a filter, ExecuTorch traces the program once less.
        return ops, None if all(map(is_taken, present)) else is_taken

    @torch_defaults()
    def partition(self, program: ExportedProgram, is_in_place: bool) -> PartitionResult:
        """`is_in_place` says whether our own passes will plan its memory."""
        options = self.options
        self._dynamic_inputs.check(program)
        self._check_settings(program)
        self._refuse_while_loops(program, self.outliner.obstacle)
        require_results_apart(program)
        result = partition(program, options.selection, options.per_op, options.split_weights)
        specs = {tag: delegation_spec(d.nodes[0], tag) for tag, d in result.delegates.items()}
        self._specs += specs.values()

        spared = self._record_caches(program, result, is_in_place)
        missing = origins.PLUGINS.keys() - self.report.plugins.keys()
        records = collect.records(result.stretches, result.denials.get, spared, missing)
        leftovers = [leftover for record in records for leftover in record.leftovers]
        region = self._unpartitioned.pop(0) if self._unpartitioned else ""
        self._add_records(region, records)
        if control_flow_in(program.graph) and not region:
            self._note_control_flow(program, self.outliner.obstacle)
        self.report.fired.update(result.fired)
        text.publish(self.report)
        if options.verbose:
            print(self.report, file=sys.stderr)

        if any(map(fx.is_quantization, result.outside)):
            fail_on_stray_quantization(leftovers, self.report.near_misses)
            register_quantized_kernels()
        if not is_in_place:  # Else `finished` says so.
            text.warn_of_missing_kernels(leftovers)
        self._strictness.learn_names(program.graph)
        self._strictness.enforce(list(filter(collect.runs_at_all, result.outside)), leftovers)
        return PartitionResult(program, specs)

    def _add_records(self, region: str, records: list[Stretch]) -> None:
        """A region's go to the first method that calls it."""
        routines = self.outliner.routines
        callers = [n for n, name in enumerate(self.methods) if region in regions_of(name, routines)]
        number = callers[0] if callers else len(self.report.methods)
        self.report.methods += [[] for _ in range(number + 1 - len(self.report.methods))]
        self.report.methods[number] += records
        for record in records:
            record.region, record.place = region, self.outliner.places.get(region, "")

    def _note_control_flow(self, program: ExportedProgram, why: str) -> None:
        first = described(control_flow_in(program.graph)[0])
        note = f"The bodies of branches and loops, such as {first}, are not rewritten or quantized"
        self.report.notes.append(f"{note}, since {why}.")

    def _refuse_while_loops(self, program: ExportedProgram, why: str) -> None:
        for loop, _ in nested_in(program.graph, program.graph_module):
            if loop.target is WHILE_LOOP:
                problem = f"Cannot lower {described(loop)}: ExecuTorch has no such loop, and {why}."
                raise LoweringError(printable(problem))

    def _record_caches(
        self, program: ExportedProgram, result: Partition, is_in_place: bool
    ) -> set[Node]:
        """Returns the nodes that the finished program runs without a copy of their cache."""
        writes = None
        if is_in_place:
            writes = writes_in_place(program, (n for each in result.stretches for n in each.nodes))
        constants = Constants(program)
        self.report.caches += caches.records(constants.state, constants.finals, writes)
        inside = {node for each in result.delegates.values() for node in each.nodes}
        return {*(writes or ()), *shared_slices(writes or (), inside)}

    def _copied(self, program: ExportedProgram) -> ExportedProgram:
        if self.outliner.obstacle:
            self._refuse_while_loops(program, self.outliner.obstacle)
        nodes = [node for graph in fx.graphs(program) for node in graph.nodes]
        for graph in fx.graphs(program):
            self._strictness.learn_names(graph)
        for node in nodes:
            self._size_names.update(map(str, node.meta.get("unbacked_bindings") or ()))
        if self.options.settings.quantization:
            self._module_names.update(*map(fx.module_names, nodes))
        self._dynamic_inputs.add(program)
        return functional_copy(program)

    def _rewritten(
        self, functional: Mapping[Any, ExportedProgram], keep_whole: bool
    ) -> dict[Any, ExportedProgram]:
        selection, settings, log = self.options.selection, self.options.settings, RewriteLog()
        unshielded = selection.kept_whole() if keep_whole else []
        for program in functional.values():
            warn_of_float8(program)
            self._ledger.before_rewrites(program)
        results = run_rewrites(
            functional, selection, settings, self._quantizer, self.outliner, unshielded, log
        )
        for name, why in self.outliner.uncut.items():
            if name is not None:
                self._refuse_while_loops(results[name], why)
                self._note_control_flow(results[name], why)
        for program in results.values():
            self._ledger.after_rewrites(program)
            for call in _calls(program) if self.options.needing_rewrites else ():
                marks.PREPARED.put(call, True)
        self.report.fired.update(log.fired)
        for config in selection.active(TechniqueConfig) if not settings.samples else ():
            if config.name in self.options.enabled and not self.report.fired[config.name]:
                raise InputError(
                    f"{config.name} has nothing to work on without samples. Give them with "
                    "calibration= (--calibration)."
                )
        self.report.near_misses += [collect.near_miss(*miss) for miss in log.near_misses]
        self.report.notes += [note for method in self.plan.methods for note in method.notes]
        self.report.weights = weights.records(self.plan, self._quantizer.refused)
        self.thresholds |= log.thresholds
        return results

    def _check_settings(self, program: ExportedProgram) -> None:
        settings = self.options.settings
        calls, asked = _calls(program), self.options.needing_rewrites
        is_prepared = not calls or any(map(marks.PREPARED.of, calls))
        if asked and not is_prepared:
            raise InputError(
                f"{asked[0]} needs a flow that rewrites. Call prepare() on this program first, or "
                "use xnnconfigs.lower."
            )
        settings.quantization.check_names(self._module_names, self._quantizer.layer_names)
        if settings.samples and not any(method.calls for method in self.plan.methods):
            raise InputError("calibration holds no samples that fit the inputs of any method.")
        bounds = settings.size_bounds
        if isinstance(bounds, Mapping) and (missing := set(bounds) - self._size_names):
            known = ", ".join(sorted(self._size_names)) or "none"
            raise InputError(f"{unknown('size', min(missing), ())} The program's are: {known}.")


def _calls(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "call_function"]


class JobPartitioner(Partitioner):
    """Hands ExecuTorch's calls to a job whose programs are prepared, and which we will finish."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job

    def ops_to_not_decompose(self, ep: ExportedProgram) -> KeptWhole:
        return self.job.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return self.job.partition(exported_program, is_in_place=True)
