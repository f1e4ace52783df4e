"""ExtendedXnnpackPartitioner: stock's interface over the registry's configs."""

from collections.abc import Callable, Iterable, Mapping

from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.sizes import SizeBounds
from xnnconfigs.pipeline import verify
from xnnconfigs.pipeline.job import Job
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.request import (
    LoweringRequest,
    Programs,
    by_method,
    require_a_loss,
    require_program,
)
from xnnconfigs.quantization.calibration.samples import Calibration
from xnnconfigs.registry.plugins import Registry
from xnnconfigs.report import collect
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
        options = Options.of(
            configs,
            config_precisions,
            per_op_mode,
            verbose,
            registry=registry,
            enable=enable,
            disable=disable,
            size_bounds=size_bounds,
            strict=strict,
            split_weights=split_weights,
            quantize=quantize,
            keep_float=keep_float,
            calibration=calibration,
            max_size=max_size,
            max_loss=max_loss,
            **kwargs,
        )
        require_a_loss(options)
        super().__init__(configs, config_precisions, per_op_mode, **kwargs)
        self.registry, self._options = options.registry, options
        self._job = Job(options)
        self._report = self._job.report

    @property
    def report(self) -> Report:
        """The latest lowering, with all of its methods."""
        return self._report

    def prepare(self, program: ExportedProgram) -> ExportedProgram:
        """Returns a rewritten copy for `to_edge`, which only this partitioner can lower."""
        return self._prepared(program, keep_whole=False)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        """ExecuTorch's hook for rewriting, which `to_edge_transform_and_lower` calls."""
        return self._prepared(exported_program, keep_whole=True)

    def ops_to_not_decompose(
        self, ep: ExportedProgram
    ) -> tuple[list[OpOverload], Callable[[Node], bool] | None]:
        """ExecuTorch's hook for the ops to keep whole, and a filter for their nodes."""
        return self._job.ops_to_not_decompose(ep)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        """ExecuTorch's hook for tagging the nodes of each delegate."""
        job = self._current_job(is_over=self._job.has_serialized)
        job.report.notes += collect.taken_from_earlier_partitioners(exported_program)
        return job.partition(exported_program, is_in_place=False)

    def _prepared(self, program: ExportedProgram, keep_whole: bool) -> ExportedProgram:
        require_program(program)
        job = self._current_job(is_over=bool(self._job.report.methods))
        result = job.prepare(program, keep_whole)
        if self._options.is_lossy and job.plan.methods:
            request = LoweringRequest({"forward": program}, self._options)
            verdict = verify.verdict_without_file(request, job, job.latest_stages)
            verify.record(verdict, job)
            verify.require_right(verdict, is_expected=not verdict.accuracy)
        return result

    def _current_job(self, is_over: bool) -> Job:
        """ExecuTorch does not say when a lowering begins, but its steps only go forward."""
        if self._options.settings.quantization.max_size:
            raise InputError(
                "max_size needs a flow that sees the finished file. Use xnnconfigs.lower or "
                "xnnconfigs.recipe."
            )
        if is_over:
            self._job = Job(self._options)
        self._report = self._job.report
        return self._job


def request_for(partitioner: ExtendedXnnpackPartitioner, programs: Programs) -> LoweringRequest:
    """With its options. Its `report` becomes that of the lowering."""

    def publish(report: Report) -> None:
        partitioner._report = report  # noqa: SLF001

    return LoweringRequest(by_method(programs), partitioner._options, publish=publish)  # noqa: SLF001
