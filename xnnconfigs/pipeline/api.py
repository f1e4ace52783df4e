"""`lower`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from executorch.exir import ExecutorchBackendConfig, ExecutorchProgramManager
from executorch.exir.backend.partitioner import Partitioner

from xnnconfigs.core.progress import Progress
from xnnconfigs.pipeline import run, verify
from xnnconfigs.pipeline.partitioner import ExtendedXnnpackPartitioner, request_for
from xnnconfigs.pipeline.request import Programs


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
    new partitioner; pass one of your own to read its report. Our settings are merged into
    `backend_config`. A quantized file is checked on a quarter of the `calibration` samples, or else
    on the program's example, and one that is over the loss limit is an error.

    In a list of partitioners ours comes last, and lowers what the others leave.
    """
    if partitioner and options:
        raise TypeError("Pass a partitioner, or the options for one, but not both.")
    given = partitioner or ExtendedXnnpackPartitioner(**options)
    *earlier, ours = given if isinstance(given, Sequence) else [given]
    others_are_ours = any(isinstance(each, ExtendedXnnpackPartitioner) for each in earlier)
    if not isinstance(ours, ExtendedXnnpackPartitioner) or others_are_ours:
        raise TypeError("Pass one ExtendedXnnpackPartitioner, after any other partitioners.")
    request = replace(
        request_for(ours, program),
        constant_methods=constant_methods,
        backend_config=backend_config,
        earlier_partitioners=earlier,
        generate_etrecord=generate_etrecord,
        progress=progress,
    )
    result = run.run(request)
    verify.require_right(result.verdict, is_expected=request.options.is_lossy)
    return result.manager
