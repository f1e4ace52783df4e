"""The `xnnconfigs` command. Each subcommand imports torch only once it needs it."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import xnnconfigs
from xnnconfigs.core import heap
from xnnconfigs.core.errors import InputError, printable
from xnnconfigs.core.files import check_writable, write_atomically
from xnnconfigs.report import text
from xnnconfigs.report.model import FORMAT_VERSION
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
    Skip,
    Strict,
    Weights,
    constant_method,
    image_size_of,
    load,
    many,
    options_of,
    registry_of,
)
from xnnconfigs.tools.console import Exit, fail, working

app = typer.Typer(
    help="Lowers PyTorch programs to ExecuTorch's XNNPACK delegate, and explains the result. "
    "A .pt2 can run code when it is loaded, so load only files that you trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _version(asked: bool) -> None:
    if asked:
        print(xnnconfigs.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True)] = False,
) -> None:
    """Holds the options that come before a command."""


def _print_json(**entries: object) -> None:
    print(json.dumps({"format_version": FORMAT_VERSION, **entries}, indent=2))


@app.command()
def lower(
    model: Model,
    output: Annotated[Path | None, Option("-o", "--output", help="Default: MODEL.pte.")] = None,
    weights: Weights = None,
    etrecord: Annotated[
        Path | None, Option(metavar="FILE", help="Write an ETRecord for ExecuTorch's Inspector.")
    ] = None,
    no_verify: Annotated[bool, Option("--no-verify", help="Do not walk the file first.")] = False,
    constant: Annotated[
        Names, many(metavar="NAME=JSON", help="Add a method that returns this.")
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
    print("\n".join(map(printable, lines)))


@app.command()
def export(
    model: Annotated[str, Argument(metavar="NAME_OR_FOLDER", help="A transformers model.")],
    output: Annotated[Path, Option("-o", "--output")] = Path("model.pte"),
    task: Annotated[
        str | None, Option(help="Default: the one that the model was saved for.")
    ] = None,
    capacity: Annotated[int | None, Option(help="The most positions, prompt included.")] = None,
    chunk: Annotated[int | None, Option(help="The most tokens in one call of a decoder.")] = None,
    batch: Annotated[int | None, Option(help="The most samples or images in one call.")] = None,
    seconds: Annotated[int | None, Option(help="The longest sound.")] = None,
    image_size: Annotated[
        str | None, Option(metavar="HxW", help="Default: the processor's.")
    ] = None,
    logits: Annotated[
        int | None, Option(metavar="N", help="Return the logits of a call's last N tokens.")
    ] = None,
    draft: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help='A smaller model that guesses tokens ahead, "lookup" (the default) or "none".',
        ),
    ] = None,
    no_prefix_cache: Annotated[
        bool, Option("--no-prefix-cache", help="Compute a prompt again even if the cache holds it.")
    ] = False,
    short_audio: Annotated[
        bool,
        Option("--short-audio", help="Skip Whisper's padding. It needs speech in --calibration."),
    ] = False,
    one_file: Annotated[
        bool, Option("--one-file", help="Leave out the second file, for the ASR runner.")
    ] = False,
    revision: Annotated[str | None, Option(help="A commit, branch or tag on the hub.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
    weights: Weights = None,
    cpu: Cpu = None,
    explain: Annotated[bool, Option("--explain", help="Print the full report.")] = False,
    html: Page = None,
    profile: Profile = False,
    as_json: Json = False,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE_OR_FOLDER", help="Your own text, pictures or sound.")
    ] = None,
    max_size: MaxSize = None,
    max_loss: MaxLoss = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Export a model from the hub or a folder to a .pte, and check it."""
    given = dict(locals())
    with working() as say:
        for path in filter(None, (output, weights, html)):
            check_writable(path, Path(model))
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(not sys.stderr.isatty()))
        from xnnconfigs.hub import summary
        from xnnconfigs.hub.exporter import Destination, ExportRequest, Shortcuts, Sizes, export

        sizes = Sizes(capacity, chunk, batch, seconds, image_size_of(image_size), logits)
        is_saved = calibration and calibration.suffix in (".pt", ".pth")
        samples = files.load_samples(calibration) if calibration and is_saved else calibration
        options, destination = (
            options_of(given) | {"calibration": samples},
            Destination(output, weights),
        )
        request = ExportRequest(
            model,
            destination,
            task,
            sizes,
            options,
            trust_remote_code,
            revision,
            cpu,
            one_file,
            profile,
            Shortcuts(draft, not no_prefix_cache, short_audio),
        )
        result = export(request, say)
        if html:
            write_atomically(html, lambda file: file.write(page(model, [result.report]).encode()))
    if as_json:
        _print_json(**summary.as_json(result))
    else:
        print("\n".join(map(printable, summary.lines(result, explain or profile))))


@app.command()
def explain(
    model: Model,
    as_json: Json = False,
    stock: Annotated[
        bool, Option("--stock", help="Explain the stock partitioner instead.")
    ] = False,
    both: Annotated[bool, Option("--both", help="Explain ours and stock, side by side.")] = False,
    profile: Profile = False,
    html: Page = None,
    everything: Annotated[bool, Option("--all", help="List every node left outside.")] = False,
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
        _print_json(reports=[report.to_dict() for report in reports])
    else:
        parts = [text.side_by_side(reports)] if both else []
        print(*parts, *(text.render(report, everything) for report in reports), sep="\n\n")
    if found.failed_gate:
        fail(found.failed_gate, Exit.CHECK_FAILED)


@app.command()
def verify(
    model: Model,
    inputs: Annotated[
        list[Path] | None, many(metavar="FILE.pt", help="torch.save of one call's inputs.")
    ] = None,
    pte: Annotated[
        Path | None, Option(metavar="FILE", help="Check this file, in place of a new lowering.")
    ] = None,
    weights: Annotated[Path | None, Option(metavar="FILE.ptd", help="That file's weights.")] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="As a share of the largest output.")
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
    """Compare the lowered program with eager PyTorch."""
    given = dict(locals())
    with working() as say:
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
        _print_json(**result.to_dict())
    else:
        print(result)
    if not result:
        crashed = any(check.status == "crash" for check in result.checks)
        raise typer.Exit(Exit.CRASHED if crashed else Exit.CHECK_FAILED)


@app.command()
def inspect(
    model: Annotated[Path, Argument(metavar="MODEL.pte", readable=False)], as_json: Json = False
) -> None:
    """Print each delegate's XNNPACK graph, and the kernels that an app must link."""
    with working():
        data = files.read_pte(model)
        from xnnconfigs.runtime import pte

        try:
            delegates, needs = pte.delegates(data), pte.needs(data)
        except Exception as error:
            raise InputError(f"{model} is truncated or damaged") from error
    if as_json:
        _print_json(delegates=list(map(vars, delegates)), **vars(needs))
        return
    print("\n\n".join("\n".join(pte.listing(d)) for d in delegates) or "no delegates", end="\n\n")
    print(printable(f"kernels to link: EXECUTORCH_SELECT_OPS_LIST={','.join(needs.kernels)}"))


@app.command()
def plugins(as_json: Json = False, skip: Skip = None, no_autoload: NoAutoload = False) -> None:
    """List the plugins, with their configs and tasks."""
    with working():
        registry = registry_of(skip, no_autoload)
        from xnnconfigs.tools import catalog

        registry.tasks()  # A plugin that fails here ends in one line.
    if as_json:
        _print_json(plugins=catalog.entries(registry))
    else:
        catalog.print_table(registry)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    heap.allow_tuning()
    # As an exception, termination removes partial files and ends the runtime's process.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    app(prog_name="xnnconfigs")
