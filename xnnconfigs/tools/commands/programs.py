"""The commands for a program from torch.export."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import xnnconfigs
from xnnconfigs.core.errors import InputError, flag
from xnnconfigs.core.files import check_writable, head_of, is_pte, write_atomically
from xnnconfigs.report import text
from xnnconfigs.report.page import page
from xnnconfigs.tools import files
from xnnconfigs.tools.arguments import (
    Bounds,
    Calibration,
    Cpu,
    Disable,
    Enable,
    Imports,
    Json,
    KeepFloat,
    MaxLoss,
    MaxSize,
    Model,
    Names,
    NoAutoload,
    Page,
    Profile,
    Quantize,
    RemoteCode,
    Skip,
    Strict,
    Weights,
    constant_method,
    load,
    many,
    registry_of,
)
from xnnconfigs.tools.console import (
    Exit,
    fail,
    print_json,
    print_lines,
    quiet_transformers,
    working,
)

_FOR_EXPORTS = {
    "checkpoint": "--model",
    "data": "--data",
    "trust_remote_code": "--trust-remote-code",
}
_LOWERING_OPTIONS = "inputs pte enable disable size_bound quantize keep_float calibration max_size"
_FOR_PROGRAMS = {name: flag(name) for name in _LOWERING_OPTIONS.split()} | {"imports": "--import"}


def lower(
    model: Model,
    output: Annotated[
        Path | None, Option("-o", "--output", help="The file to write. By default it is MODEL.pte.")
    ] = None,
    weights: Weights = None,
    etrecord: Annotated[
        Path | None, Option(metavar="FILE", help="Write an ETRecord for ExecuTorch's Inspector.")
    ] = None,
    no_verify: Annotated[
        bool, Option("--no-verify", help="Write the file without checking it.")
    ] = False,
    constant: Annotated[
        Names, many(metavar="NAME=JSON", help="Add a method that returns this constant.")
    ] = None,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    size_bound: Bounds = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    calibration: Calibration = None,
    max_size: MaxSize = None,
    max_loss: MaxLoss = None,
    imports: Imports = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Lower a program to a .pte, and check it before it is written."""
    given = dict(locals())
    with working() as say:
        output = output or Path(model.parent, f"{model.stem}.pte")
        sources = [model, calibration] if calibration else [model]
        for path in filter(None, (output, weights, etrecord)):
            check_writable(path, *sources)
        constants = dict(map(constant_method, constant or ()))
        program, options = load(given)
        from xnnconfigs.tools.lowering import Destination, Options, lower_to_files

        checked, destination = Options.of(**options), Destination(output, weights)
        lines = lower_to_files(
            program, checked, destination, etrecord, constants, not no_verify, say
        )
    print_lines(lines)


def explain(
    model: Model,
    as_json: Json = False,
    stock: Annotated[
        bool, Option("--stock", help="Explain ExecuTorch's own partitioner instead.")
    ] = False,
    both: Annotated[
        bool, Option("--both", help="Explain both partitioners, side by side.")
    ] = False,
    profile: Profile = False,
    html: Page = None,
    everything: Annotated[
        bool, Option("--all", help="List every node that is not delegated.")
    ] = False,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    size_bound: Bounds = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    calibration: Calibration = None,
    max_size: MaxSize = None,
    max_loss: MaxLoss = None,
    imports: Imports = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Say what is not delegated, why, and what it costs."""
    given = dict(locals())
    with working() as say:
        if html:
            check_writable(html, model)
        program, options = load(given)
        from xnnconfigs.tools.explain import Options, explain

        ours = Options.of(**options) if both or not stock else None
        if not ours and any(value for name, value in options.items() if name != "registry"):
            raise InputError("--stock takes none of our options. To compare with them, use --both.")
        found = explain(program, ours, both or stock, profile, say)
        reports = found.reports
        if html:
            write_atomically(html, lambda file: file.write(page(model.name, reports).encode()))
    if as_json:
        print_json(reports=[report.to_dict() for report in reports])
    else:
        parts = [text.side_by_side(reports)] if both else []
        print(*parts, *(text.render(report, everything) for report in reports), sep="\n\n")
    if found.failed_gate:
        fail(found.failed_gate, Exit.CHECK_FAILED)


def verify(
    model: Annotated[
        Path,
        Argument(
            metavar="MODEL.pt2|MODEL.pte", help="A program, or a file from export.", readable=False
        ),
    ],
    checkpoint: Annotated[
        str | None,
        Option(
            "--model",
            metavar="NAME",
            help="For a .pte: the checkpoint. By default its manifest names it.",
        ),
    ] = None,
    data: Annotated[
        Path | None,
        Option(metavar="FILE_OR_FOLDER", help="For a .pte: your own text, pictures or sound."),
    ] = None,
    trust_remote_code: RemoteCode = False,
    inputs: Annotated[
        list[Path] | None,
        many(metavar="FILE.pt", help="Also check this call, saved with torch.save."),
    ] = None,
    pte: Annotated[
        Path | None, Option(metavar="FILE", help="Check this file, in place of a new lowering.")
    ] = None,
    weights: Annotated[
        Path | None,
        Option(metavar="FILE.ptd", help="The separate weights of the file that is checked."),
    ] = None,
    tolerance: Annotated[
        float | None,
        Option(min=0, help="The allowed error, as a share of an output's largest value."),
    ] = None,
    cpu: Cpu = None,
    as_json: Json = False,
    enable: Enable = None,
    disable: Disable = None,
    size_bound: Bounds = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    calibration: Calibration = None,
    max_size: MaxSize = None,
    max_loss: MaxLoss = None,
    imports: Imports = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Compare a lowered program with eager PyTorch, or an exported file with its checkpoint."""
    given = dict(locals())
    with working() as say:
        is_export = is_pte(head_of(model))
        for name, spelled in (_FOR_PROGRAMS if is_export else _FOR_EXPORTS).items():
            if given[name]:
                raise InputError(
                    f"{spelled} is for a {'.pt2' if is_export else '.pte'}, and {model} is none"
                )
        if is_export:
            quiet_transformers()
            xnnconfigs.hub.require_extra()
            from xnnconfigs.hub.rechecking import RecheckRequest, recheck
            from xnnconfigs.tools.verify import Verification

            registry = registry_of(skip, no_autoload)
            request = RecheckRequest(
                model,
                registry,
                weights,
                checkpoint,
                data,
                cpu,
                tolerance,
                max_loss,
                trust_remote_code,
            )
            found = recheck(request, say)
            result = Verification(found.verdict, is_bisected=False)
        else:
            program, options = load(given)
            calls = [files.load_inputs(path) for path in inputs or ()]
            result = xnnconfigs.verify(
                program,
                calls,
                pte=pte,
                weights=weights,
                tolerance=tolerance,
                cpu=cpu,
                progress=say,
                **options,
            )
    if as_json:
        print_json(**result.to_dict(), **found.to_dict() if is_export else {})
    else:
        print_lines([*str(result).splitlines(), *(found.lines if is_export else ())])
    if not result:
        crashed = any(check.status == "crash" for check in result.checks)
        raise typer.Exit(Exit.CRASHED if crashed else Exit.CHECK_FAILED)
