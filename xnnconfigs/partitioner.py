"""ExtendedXnnpackPartitioner: stock's interface over the registry's configs."""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.constants import Constants
from xnnconfigs.errors import InputError, unknown
from xnnconfigs.partition import tags
from xnnconfigs.partition.claims import Judge
from xnnconfigs.partition.delegates import stretches
from xnnconfigs.prepare.dynamism import dynamic_inputs, warn_of_fixed
from xnnconfigs.prepare.run import check_bounds, functional_copy, rewritten
from xnnconfigs.prepare.sharing import StateLedger
from xnnconfigs.registry import Registry
from xnnconfigs.report import collect, strict, text
from xnnconfigs.report.model import Report, Stretch
from xnnconfigs.selection import Selection, names


class ExtendedXnnpackPartitioner(XnnpackPartitioner):
    """XnnpackPartitioner with the configs of a Registry. docs/usage.md lists the arguments."""

    _last_specs: list[Any]

    def __init__(
        self,
        configs: list[type] | None = None,
        config_precisions: Any = None,
        per_op_mode: bool = False,
        verbose: bool = False,
        *,
        registry: Registry | None = None,
        enable: Iterable[str] | None = None,
        disable: Iterable[str] | None = None,
        size_bounds: int | Mapping[str, int] | None = None,
        strict: Iterable[str] | bool = False,
        split_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        self.registry = registry or Registry()
        pairs = [config.body for config in self.registry.configs if config.kind == "upstream"]
        _check_arguments(kwargs, [*(configs or ()), *pairs], size_bounds)
        if configs and not any(issubclass(c, tuple(ALL_PARTITIONER_CONFIGS)) for c in configs):
            warnings.warn(
                "configs= replaces all of stock's configs. To add to them, register a plugin.",
                stacklevel=2,
            )
        if isinstance(config_precisions, ConfigPrecisionType):
            config_precisions = [config_precisions]
        super().__init__(configs, config_precisions, per_op_mode, **kwargs)
        listed = self.target_partitioner_configs.values()
        self._selection = Selection(
            self.registry, names(enable), names(disable), listed, config_precisions, kwargs
        )
        self._size_bounds, self._verbose = size_bounds, verbose
        self._split_weights = split_weights
        self._strict = strict if isinstance(strict, bool) else names(strict)
        self._begin()

    @property
    def report(self) -> Report:
        """The latest lowering, with all of its methods."""
        return self._report

    def prepare(self, program: ExportedProgram) -> ExportedProgram:
        """Returns a rewritten copy for `to_edge`, which only this partitioner can lower."""
        return self._prepare(program, unshielded=())

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        # Ops that stock keeps whole by name stay visible to the partitioners before this one.
        return self._prepare(exported_program, self._kept_whole())

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[Any], Callable[[Node], bool] | None]:
        judge, kept = Judge(self._selection, ep, Constants(ep).data), self._kept_whole()

        def is_taken(node: Node) -> bool:
            return node.graph is ep.graph and fx.op(node) in kept and judge.accepts(node)

        present = [n for graph in fx.graphs(ep) for n in graph.nodes if n.target in kept]
        present = [node for node in present if not fx.is_quantization(node)]
        ops = list(dict.fromkeys(node.target for node in present))
        # Without a filter, ExecuTorch traces the program once less.
        return ops, None if all(map(is_taken, present)) else is_taken

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if self._is_finished():
            self._begin()
        constants = Constants(exported_program)
        judge = Judge(self._selection, exported_program, constants.data)
        heavy = constants.data if self._split_weights else {}
        specs: dict[str, Any] = {}
        records: list[Stretch] = []
        outside: list[Node] = []
        for graph in fx.graphs(exported_program):
            claims = judge.claims(graph)
            claim_of = {node: claim for claim in reversed(claims) for node in claim.nodes}
            found = stretches(graph, claims, judge, self.per_op_mode, heavy)
            inside = {node for stretch in found if stretch.delegated for node in stretch.nodes}
            claims = [claim for claim in claims if claim.node in inside]
            tags.tag_fused_quantization(claims)
            self._report.fired.update(claim.config.name for claim in claims)
            for stretch in found:
                records += collect.record(
                    stretch.nodes,
                    stretch.delegated,
                    lambda node: collect.denial_of(node, judge.denials.get(node)),
                )
                if stretch.delegated:
                    tag = f"tag{len(specs)}"
                    specs[tag] = tags.tag_delegate(tag, stretch.nodes, claim_of, constants)
                else:
                    outside += stretch.nodes
            tags.let_planner_order_strides([*outside, graph.output_node()], graph.nodes)
        if constants.state:
            tags.drop_gradients(exported_program.graph)
        weights = {**exported_program.constants, **exported_program.state_dict}
        tags.keep_initial_state(constants, weights, self._state.zero)
        self._report.fired.update(judge.swayed)
        self._report.methods.append(records)
        self._last_specs = list(specs.values())
        self._conclude(exported_program, outside, records)
        return PartitionResult(exported_program, specs)

    def _begin(self) -> None:
        versions = {plugin.name: plugin.version for plugin in self.registry.plugins}
        self._report = Report(plugins=versions)
        self._last_specs = []
        self._state = StateLedger()
        self._names: set[str] = set()
        self._sizes: set[str] = set()
        self._dynamic: list[Any] = []

    def _is_finished(self) -> bool:
        """ExecuTorch partitions every method before it serializes any."""
        return any(spec.backend_id.serialized for spec in self._last_specs)

    def _kept_whole(self) -> list[Any]:
        instances = (self._selection.instances[c] for c in self._selection.active("upstream"))
        return [op for op in (instance.get_original_aten() for instance in instances) if op]

    def _needs_ops_kept_whole(self, program: Any) -> bool:
        """Whether it holds work for an upstream config, which plain `to_edge` would decompose."""
        pairs = {op for config in self._selection.active("upstream") for op in config.ops}
        nodes = program.graph.nodes if isinstance(program, ExportedProgram) else ()
        return any(
            fx.op(node) in pairs or fx.op_name(node).endswith("dequantize_per_tensor.default")
            for node in nodes
        )

    def _prepare(self, program: ExportedProgram, unshielded: Iterable[Any]) -> ExportedProgram:
        if not isinstance(program, ExportedProgram):
            raise TypeError(f"Expected a program from torch.export, not {type(program).__name__}.")
        if self._report.methods:
            self._begin()
        for node in program.graph.nodes:
            self._names |= strict.names_of(node) if self._strict else set()
            self._sizes |= set(map(str, node.meta.get("unbacked_bindings") or ()))
        self._dynamic += dynamic_inputs(program)
        functional = functional_copy(program)
        self._state.before_rewrites(functional)
        result = rewritten(
            functional, self._selection, self._size_bounds, set(unshielded), self._report.fired
        )
        self._state.after_rewrites(result)
        return result

    def _conclude(
        self, program: ExportedProgram, outside: list[Node], records: list[Stretch]
    ) -> None:
        text.publish(self._report)
        if self._verbose:
            print(self._report, file=sys.stderr)
        check_bounds(self._size_bounds, self._sizes)
        warn_of_fixed(self._dynamic)
        if isinstance(self._strict, list):
            self._names.update(name for n in program.graph.nodes for name in strict.names_of(n))
            strict.check_names(self._strict, self._names)
        if self._strict:
            leftovers = [leftover for record in records for leftover in record.leftovers]
            running = filter(collect.runs_at_all, outside)
            strict.enforce(self._strict, list(zip(running, leftovers, strict=True)))


def _check_arguments(given: Iterable[str], configs: list[type], size_bounds: Any) -> None:
    known = set(inspect.signature(ExtendedXnnpackPartitioner).parameters) - {"kwargs"}
    for kind in {base for config in configs for base in config.__mro__}:
        # Upstream configs read their options with kwargs.get("name").
        if code := getattr(vars(kind).get("__init__"), "__code__", None):
            known |= {c for c in code.co_consts if isinstance(c, str) and c.isidentifier()}
            known |= set(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount])
    for name in given:
        if name not in known:
            raise TypeError(unknown("argument", name, known))
    bounds = size_bounds.values() if isinstance(size_bounds, Mapping) else [size_bounds]
    if size_bounds is not None and not all(type(b) is int and 0 < b < 2**31 - 1 for b in bounds):
        raise InputError(
            "size_bounds takes a positive int, or one for each name, as in {'u0': 64}."
        )
