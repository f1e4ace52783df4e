"""What `xnnconfigs lower` does with a loaded program."""

from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from xnnconfigs.checking.inputs.walk import SHORT
from xnnconfigs.core.files import write_atomically
from xnnconfigs.core.progress import Progress
from xnnconfigs.pipeline import run, verify
from xnnconfigs.pipeline.options import Options
from xnnconfigs.pipeline.request import Checks, LoweringRequest, by_method, require_a_loss
from xnnconfigs.pipeline.write import Destination, send_weights_out
from xnnconfigs.report import text


def lower_to_files(
    program: ExportedProgram,
    options: Options,
    destination: Destination,
    etrecord: Path | None,
    constants: dict[str, Any],
    walks: bool,
    progress: Progress,
) -> list[str]:
    """Returns the lines to print. A file that fails its check is not written."""
    require_a_loss(options)
    destination.check()
    request = LoweringRequest(
        by_method(program),
        options,
        constants or None,
        send_weights_out([program]) if destination.weights else None,
        generate_etrecord=bool(etrecord),
        checks=Checks(SHORT if walks else None),
        destination=destination,
        progress=progress,
    )
    result = run.run(request)
    verify.require_right(result.verdict, is_expected=walks or options.is_lossy)
    if etrecord:
        write_atomically(etrecord, result.manager.get_etrecord().save)
    report, written = result.report, [*destination.paths, *filter(None, [etrecord])]
    wrote = f"wrote {' and '.join(map(str, written))}"
    lines = [text.summary(report), *text.weight_lines(report.weights), *text.note_lines(report)]
    return [*lines, *result.verdict.lines, wrote]
