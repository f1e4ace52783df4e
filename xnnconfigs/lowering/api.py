"""`lower` and `recipe`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from executorch.exir import EdgeProgramManager, ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner

from xnnconfigs.checking import proof
from xnnconfigs.checking.checker import Checker, Files, Verdict
from xnnconfigs.checking.trials import Trials
from xnnconfigs.checking.walk import Effort
from xnnconfigs.lowering.memory.prefixes import PrefixSharingPlanner
from xnnconfigs.lowering.memory.writes import write_state_in_place
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.lowering.pipeline import Lowered, Pipeline, Programs, Progress, by_method
from xnnconfigs.runtime.host import Host

if TYPE_CHECKING:
    from executorch.export import ExportRecipe, QuantizationRecipe


def lower(
    program: Programs,
    partitioner: ExtendedXnnpackPartitioner | Sequence[Partitioner] | None = None,
    *,
    constant_methods: dict[str, Any] | None = None,
    progress: Progress = lambda step: None,
    backend_config: ExecutorchBackendConfig | None = None,
    generate_etrecord: bool = False,
    **options: Any,
) -> ExecutorchProgramManager:
    """Lowers a program, or one for each method, with the fastest settings.

    Returns ExecuTorch's ExecutorchProgramManager, whose `buffer` is the .pte. `options` go to a
    new partitioner; pass one of your own to read its report. Methods share mutable buffers
    of the same name. Our settings are merged into `backend_config`. With `calibration`, the file is
    checked on the last quarter of the samples, and a ruined one is an error.

    In a list of partitioners ours comes last, and lowers what the others leave.
    """
    if partitioner and options:
        raise TypeError("Pass a partitioner, or the options for one, but not both.")
    given = partitioner or ExtendedXnnpackPartitioner(**options)
    *earlier, ours = given if isinstance(given, Sequence) else [given]
    others_are_ours = any(isinstance(each, ExtendedXnnpackPartitioner) for each in earlier)
    if not isinstance(ours, ExtendedXnnpackPartitioner) or others_are_ours:
        raise TypeError("Pass one ExtendedXnnpackPartitioner, after any other partitioners.")
    pipeline = Pipeline(
        by_method(program),
        ours,
        constant_methods,
        backend_config,
        progress,
        earlier_partitioners=earlier,
        generate_etrecord=generate_etrecord,
    )
    lowered = pipeline.run()
    if lowered.job.options.request.samples:
        with Host() as host, proof.temporary_files(lowered.manager) as files:
            proven(pipeline, lowered, files, host, None)
    return lowered.manager


def proven(
    pipeline: Pipeline, lowered: Lowered, files: Files, host: Host, effort: Effort | None
) -> Verdict:
    """Checks a file on its samples, and with an `effort`, on a walk. Raises if it is wrong."""
    pipeline.progress("checking against eager")
    trials, checker = Trials(lowered.job, pipeline.programs), Checker(host)
    trials.add_samples()
    if effort:
        trials.add_walk({}, effort)
    verdict = checker.verdict(lowered.job, files, trials.accepted)
    if not lowered.job.options.request.samples:
        verdict.accuracy = None  # An example is often noise, which says nothing about accuracy.
    proof.require_right(
        verdict,
        lowered.job,
        lambda: proof.config_at_fault(pipeline, lowered.job, checker, trials.accepted),
        pipeline.progress,
    )
    return verdict


def recipe(quantization: "QuantizationRecipe | None" = None, **options: Any) -> "ExportRecipe":
    """An ExportRecipe for executorch.export.export, with an optional QuantizationRecipe."""
    from executorch.export import ExportRecipe, LoweringRecipe

    return ExportRecipe(
        name="xnnconfigs",
        quantization_recipe=quantization,
        lowering_recipe=LoweringRecipe(
            partitioners=[ExtendedXnnpackPartitioner(**options)],
            edge_manager_transform_passes=[_write_in_place_later],
        ),
        executorch_backend_config=ExecutorchBackendConfig(
            memory_planning_pass=PrefixSharingPlanner()
        ),
    )


def _write_in_place_later(edge: EdgeProgramManager) -> list[object]:
    for name in edge.methods:
        write_state_in_place(edge.exported_program(name))
    return []
