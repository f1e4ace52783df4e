"""ExtendedXnnpackPartitioner: stock's interface over the registry's configs."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping

from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.claims.constants import Constants
from xnnconfigs.claims.judge import Judge
from xnnconfigs.compat.names import STOCK_OPTIONS, OpOverload
from xnnconfigs.core.config import Upstream, names
from xnnconfigs.core.errors import unknown, warn
from xnnconfigs.core.sizes import SizeBounds
from xnnconfigs.lowering.job import Job, Stage, require_program
from xnnconfigs.lowering.options import Options
from xnnconfigs.lowering.prepare.request import Request
from xnnconfigs.quantization.recipe import Recipe
from xnnconfigs.quantization.samples import Calibration, Samples
from xnnconfigs.registry.plugins import Registry
from xnnconfigs.registry.selection import Selection
from xnnconfigs.report.model import Report


class ExtendedXnnpackPartitioner(XnnpackPartitioner):
    """XnnpackPartitioner with the configs of a Registry. docs/usage.md lists the arguments."""

    def __init__(
        self,
        configs: list[type] | None = None,
        config_precisions: ConfigPrecisionType | list[ConfigPrecisionType] | None = None,
        per_op_mode: bool = False,
        verbose: bool = False,
        *,
        registry: Registry | None = None,
        enable: Iterable[str] | None = None,
        disable: Iterable[str] | None = None,
        size_bounds: SizeBounds = None,
        strict: Iterable[str] | bool = False,
        split_weights: bool = True,
        quantize: str | Mapping[str, str] | None = None,
        keep_float: Iterable[str] | None = None,
        calibration: Calibration = None,
        max_size: int | str | None = None,
        max_loss: float | None = None,
        **kwargs: object,
    ) -> None:
        self.registry = registry or Registry()
        pairs = [config.body for config in self.registry.configs if isinstance(config, Upstream)]
        _check_option_names(kwargs, [*(configs or ()), *pairs])
        recipe = Recipe.of(quantize, names(keep_float), max_size, max_loss)
        request = Request(size_bounds, recipe, Samples.of(calibration))
        if configs and not any(issubclass(c, tuple(ALL_PARTITIONER_CONFIGS)) for c in configs):
            warn("configs= replaces all of stock's configs. To add to them, register a plugin.")
        if isinstance(config_precisions, ConfigPrecisionType):
            config_precisions = [config_precisions]
        super().__init__(configs, config_precisions, per_op_mode, **kwargs)
        listed = self.target_partitioner_configs.values()
        selection = Selection(
            self.registry, names(enable), names(disable), listed, config_precisions, kwargs
        )
        self._options = Options(
            selection=selection,
            versions={plugin.name: plugin.version for plugin in self.registry.plugins},
            request=request,
            strict=strict if isinstance(strict, bool) else names(strict),
            per_op=per_op_mode,
            split_weights=split_weights,
            verbose=verbose,
        )
        self._job = Job(self._options)

    @property
    def report(self) -> Report:
        """The latest lowering, with all of its methods."""
        return self._job.report

    def prepare(self, program: ExportedProgram) -> ExportedProgram:
        """Returns a rewritten copy for `to_edge`, which only this partitioner can lower."""
        require_program(program)
        return self._job_in(Stage.PREPARING).prepare(program, keep_whole=False)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """ExecuTorch's hook for rewriting, which `to_edge_transform_and_lower` calls."""
        require_program(exported_program)
        return self._job_in(Stage.PREPARING).prepare(exported_program, keep_whole=True)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        """ExecuTorch's hook for the ops to keep whole, and a filter for their nodes."""
        selection = self._job.options.selection
        judge, kept = Judge(selection, ep, Constants(ep)), selection.kept_whole()

        def is_taken(node: Node) -> bool:
            return node.graph is ep.graph and fx.op(node) in kept and judge.accepts(node)

        present = [n for graph in fx.graphs(ep) for n in graph.nodes if n.target in kept]
        present = [node for node in present if not fx.is_quantization(node)]
        ops = list(dict.fromkeys(node.target for node in present))
        # Without a filter, ExecuTorch traces the program once less.
        return ops, None if all(map(is_taken, present)) else is_taken

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """ExecuTorch's hook for tagging the nodes of each delegate."""
        return self._job_in(Stage.PARTITIONING).partition(exported_program)

    def _job_in(self, stage: Stage) -> Job:
        """ExecuTorch does not say when a lowering begins, but its stages only go forward."""
        if self._job.stage > stage:
            self._job = Job(self._options)
        return self._job


def options_of(partitioner: ExtendedXnnpackPartitioner) -> Options:
    return partitioner._options  # noqa: SLF001


def job_of(partitioner: ExtendedXnnpackPartitioner) -> Job:
    return partitioner._job  # noqa: SLF001


def start_job(
    partitioner: ExtendedXnnpackPartitioner,
    options: Options | None,
    holds_out: bool,
    progress: Callable[[str], object],
) -> Job:
    """Begins a lowering that our own pipeline will finish."""
    job = Job(options or options_of(partitioner), True, holds_out, progress)
    partitioner._job = job  # noqa: SLF001
    return job


def _check_option_names(given: Iterable[str], configs: list[type]) -> None:
    """Upstream configs declare no options, so beside a third party's only a slip is caught."""
    known = {*inspect.signature(ExtendedXnnpackPartitioner).parameters, *STOCK_OPTIONS} - {"kwargs"}
    are_stocks = set(configs) <= set(ALL_PARTITIONER_CONFIGS)
    for name in sorted(set(given) - known):
        if are_stocks or difflib.get_close_matches(name, known, cutoff=0.9):
            raise TypeError(unknown("argument", name, known))
