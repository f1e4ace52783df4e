"""`recipe`: ExecuTorch's own pipeline runs our steps."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner, PartitionResult
from torch.export import ExportedProgram

from xnnconfigs.compat import finishing
from xnnconfigs.pipeline import build, run, verify
from xnnconfigs.pipeline.job import KeptWhole
from xnnconfigs.pipeline.partitioner import ExtendedXnnpackPartitioner, request_for
from xnnconfigs.pipeline.request import LoweringRequest

if TYPE_CHECKING:
    from executorch.export import ExportRecipe, QuantizationRecipe


class _RecipePartitioner(ExtendedXnnpackPartitioner):
    """A recipe shows it all methods first, and lets it finish the file."""

    _request: LoweringRequest
    _start: build.Prepared
    _waiting: list[ExportedProgram]
    _shown: dict[str, ExportedProgram] | None = None

    def begin(
        self,
        partitioners: Sequence[Partitioner],
        programs: dict[str, ExportedProgram],
        backend_config: ExecutorchBackendConfig | None,
    ) -> None:
        earlier = partitioners[: partitioners.index(self)]
        request = request_for(self, programs)
        self._request = replace(
            request, earlier_partitioners=earlier, backend_config=backend_config
        )
        self._start = build.prepare(self._request)
        self._waiting = list(self._start.programs.values())
        if self._start.job.outliner.routines:  # ExecuTorch then lowers the regions as methods.
            self._shown = programs
            programs.clear()
            programs.update(self._start.programs)

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        program = self._waiting.pop(0)
        for earlier in self._request.earlier_partitioners:
            program = earlier.transform_for_pre_decomposition(program)
        return program

    def ops_to_not_decompose(self, ep: ExportedProgram) -> KeptWhole:
        return self._start.job.ops_to_not_decompose(ep) if self._start.keeps_whole else ([], None)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        return self._start.job.partition(exported_program, is_in_place=True)

    def take_over(self, edge: EdgeProgramManager) -> list[object]:
        if self._shown is not None:  # The session hands these to its user.
            self._shown.clear()
            self._shown.update(self._request.programs)
            self._shown = None

        def finish(config: ExecutorchBackendConfig | None) -> ExecutorchProgramManager:
            request = replace(
                self._request,
                backend_config=config,
                constant_methods=finishing.constant_methods_of(edge),
                generate_etrecord=finishing.has_etrecord(edge),
            )
            result = run.run(request, build.Delegated(self._start.job, edge))
            verify.require_right(result.verdict, is_expected=request.options.is_lossy)
            return result.manager

        finishing.finish_with(edge, finish)
        return []


def recipe(
    quantization: "QuantizationRecipe | None" = None,
    *,
    backend_config: ExecutorchBackendConfig | None = None,
    **options: Any,
) -> "ExportRecipe":
    """An ExportRecipe for executorch.export.export, with an optional QuantizationRecipe."""
    from executorch.export import ExportRecipe, LoweringRecipe

    partitioner = _RecipePartitioner(**options)

    def begin(partitioners: Sequence[Partitioner], programs: dict[str, ExportedProgram]) -> None:
        partitioner.begin(partitioners, programs, made.executorch_backend_config)

    made = ExportRecipe(
        name="xnnconfigs",
        quantization_recipe=quantization,
        lowering_recipe=LoweringRecipe(
            partitioners=[partitioner],
            edge_manager_transform_passes=[partitioner.take_over],
            edge_compile_config=build.edge_config(),
            pre_partitioning_callback=begin,
        ),
        executorch_backend_config=backend_config or ExecutorchBackendConfig(),
    )
    return made
