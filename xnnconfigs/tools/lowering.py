"""What `xnnconfigs lower` does with a loaded program."""

from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchProgramManager
from torch.export import ExportedProgram

from xnnconfigs.checking.walk import SHORT
from xnnconfigs.core.errors import warn
from xnnconfigs.core.files import write_atomically
from xnnconfigs.lowering.api import proven
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner, options_of
from xnnconfigs.lowering.pipeline import Pipeline, Progress, by_method
from xnnconfigs.lowering.writing import Destination, send_weights_out
from xnnconfigs.report import text
from xnnconfigs.runtime.host import Host


def lower_to_files(
    program: ExportedProgram,
    partitioner: ExtendedXnnpackPartitioner,
    output: Path,
    weights: Path | None,
    etrecord: Path | None,
    constants: dict[str, Any],
    walks: bool,
    progress: Progress,
) -> list[str]:
    """Returns the lines to print. A file that fails its check is not written."""
    destination, has_samples = Destination(output, weights), options_of(partitioner).request.samples
    destination.check()
    if walks and not (program.example_inputs or has_samples):
        warn("Could not check the file, since the program has no example inputs.")
        walks = False
    config = send_weights_out([program]) if weights else None
    pipeline = Pipeline(
        by_method(program),
        partitioner,
        constants or None,
        config,
        progress,
        generate_etrecord=bool(etrecord),
    )
    lines = []
    with Host() as host:
        if walks or has_samples:
            host.start()
        lowered = pipeline.run()
        with destination.staged(lowered.manager) as files:
            if walks or has_samples:
                verdict = proven(pipeline, lowered, files, host, SHORT if walks else None)
                lines.append(verdict.summary)
                if verdict.accuracy:
                    lines.append(f"on your samples: {verdict.accuracy.figures}")
    if etrecord:
        _write_etrecord(lowered.manager, etrecord)
    report, written = partitioner.report, [*destination.paths, *filter(None, [etrecord])]
    wrote = f"wrote {' and '.join(map(str, written))}"
    return [text.summary(report), *text.weight_lines(report.weights), *lines, wrote]


def _write_etrecord(manager: ExecutorchProgramManager, path: Path) -> None:
    write_atomically(path, manager.get_etrecord().save)
