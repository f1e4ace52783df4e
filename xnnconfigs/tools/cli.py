"""The `xnnconfigs` command. Each subcommand imports torch only once it needs it."""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import xnnconfigs
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.files import check_writable, write_atomically
from xnnconfigs.core.text import printable
from xnnconfigs.report import text
from xnnconfigs.report.model import FORMAT_VERSION
from xnnconfigs.report.page import page
from xnnconfigs.runtime.cpus import CPUS
from xnnconfigs.tools import files
from xnnconfigs.tools.console import Exit, fail, working

app = typer.Typer(
    help="Lowers PyTorch programs to ExecuTorch's XNNPACK delegate, and explains the result. "
    "A .pt2 can run code when it is loaded, so load only files that you trust.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _many(*flags: str, metavar: str, help: str) -> Any:
    return Option(*flags, metavar=metavar, help=f"{help} Repeatable.", show_default=False)


Model = Annotated[
    Path, Argument(metavar="MODEL.pt2", help="From torch.export.save.", readable=False)
]
Names = list[str] | None
Enable = Annotated[Names, _many(metavar="CONFIG", help="Switch a config on.")]
Disable = Annotated[Names, _many(metavar="CONFIG", help="Switch a config off.")]
Skip = Annotated[Names, _many("--disable-plugin", metavar="PLUGIN", help="Skip a plugin.")]
NoAutoload = Annotated[bool, Option("--no-autoload", help="Skip all installed plugins.")]
Bounds = Annotated[
    Names, _many("--size-bound", metavar="[NAME=]N", help="Bound a data-dependent size.")
]
Imports = Annotated[
    Names, _many("--import", metavar="MODULE", help="Import custom ops or types first.")
]
Strict = Annotated[Names, _many(metavar="OP|MODULE", help="Fail if it stays outside the delegate.")]
Quantize = Annotated[
    Names, _many(metavar="[MODULE=]int8|int4|float16", help="Quantize all layers, or the named.")
]
Calibration = Annotated[
    Path | None, Option(metavar="SAMPLES.pt", help="torch.save of a list of calls' inputs.")
]
MaxSize = Annotated[
    str | None, Option(metavar="SIZE", help="Such as 92MB. What 4 bits leave is spent on 8 bits.")
]
MaxLoss = Annotated[
    float | None, Option(help="The loss of accuracy from which a file counts as ruined.")
]
Weights = Annotated[Path | None, Option(metavar="FILE.ptd", help="Write the weights there.")]
Cpu = Annotated[str | None, Option(metavar="|".join(CPUS), help="Check on this emulated Arm.")]
Page = Annotated[Path | None, Option("--html", help="Also write the report as a page.")]
Profile = Annotated[bool, Option("--profile", help="Measure the report's costs with ETDump.")]
KeepFloat = Annotated[Names, _many(metavar="MODULE", help="Leave a layer out of --quantize.")]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]


def _version(asked: bool) -> None:
    if asked:
        print(xnnconfigs.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True)] = False,
) -> None:
    """Holds the options that come before a command."""


def _registry(skip: Names, no_autoload: bool) -> "xnnconfigs.Registry":
    return xnnconfigs.Registry(autoload=False if no_autoload else None, disable=skip or ())


def _size_bounds(given: Names) -> int | dict[str, int] | None:
    pairs = [bound.rpartition("=")[::2] for bound in given or ()]
    if not all(number.isdecimal() and (name or len(pairs) == 1) for name, number in pairs):
        raise InputError("--size-bound takes one number, or NAME=NUMBER for each size")
    bounds = {name: int(number) for name, number in pairs}
    return bounds.get("", bounds or None)


def _formats(given: Names) -> dict[str, str] | None:
    """One without a name is for all layers that no other names, wherever it stands."""
    pairs = [entry.rpartition("=")[::2] for entry in given or ()]
    return {name or "*": value for name, value in sorted(pairs, key=lambda p: bool(p[0]))} or None


def _image_size(given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    sizes = given.lower().split("x")
    if len(sizes) > 2 or not all(size.isdecimal() for size in sizes):
        raise InputError(f"--image-size takes HEIGHTxWIDTH, as in 480x640, not {given}")
    return int(sizes[0]), int(sizes[-1])


def _print_json(**entries: object) -> None:
    print(json.dumps({"format_version": FORMAT_VERSION, **entries}, indent=2))


def _constant_method(given: str) -> tuple[str, object]:
    name, _, value = given.partition("=")
    try:
        parsed = json.loads(value)
    except ValueError as error:
        raise InputError(
            f"--constant takes NAME=JSON, as in get_eos_ids=[2], not {given}"
        ) from error
    entries = parsed if isinstance(parsed, list) else [parsed]
    if name in ("", "forward") or not all(isinstance(e, int | float | str) for e in entries):
        raise InputError(f"--constant {given} needs a name of its own, and numbers or strings")
    return name, parsed


def _load(given: dict[str, Any]) -> tuple[Any, "xnnconfigs.ExtendedXnnpackPartitioner"]:
    """The program and the partitioner, from the parameters that commands share."""
    files.check_pt2(given["model"])
    sys.path.append(os.getcwd())
    for module in given["imports"] or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"cannot import {module}: {error}") from error
    options = _options(given)
    if given["calibration"]:
        options["calibration"] = files.load_samples(given["calibration"])
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
    return files.load_program(given["model"]), partitioner


def _options(given: dict[str, Any]) -> dict[str, Any]:
    return {
        "size_bounds": _size_bounds(given.get("size_bound")),
        "registry": _registry(given["skip"], given["no_autoload"]),
        "enable": given["enable"],
        "disable": given["disable"],
        "quantize": _formats(given["quantize"]),
        "max_size": given["max_size"],
        "max_loss": given["max_loss"],
        "keep_float": given["keep_float"],
        "strict": given.get("strict") or False,
    }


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
        Names, _many(metavar="NAME=JSON", help="Add a method that returns this.")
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
        constants = dict(map(_constant_method, constant or ()))
        program, partitioner = _load(given)
        from xnnconfigs.tools.lowering import lower_to_files

        lines = lower_to_files(
            program, partitioner, output, weights, etrecord, constants, not no_verify, say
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
        from xnnconfigs.hub.run import Destination, Order, Sizes, exported  # isort: skip
        from xnnconfigs.hub import summary

        sizes = Sizes(capacity, chunk, batch, seconds, _image_size(image_size))
        is_saved = calibration and calibration.suffix in (".pt", ".pth")
        samples = files.load_samples(calibration) if calibration and is_saved else calibration
        options, destination = (
            _options(given) | {"calibration": samples},
            Destination(output, weights),
        )
        order = Order(
            model, destination, task, sizes, options, trust_remote_code, revision, cpu, profile
        )
        result = exported(order, say)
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
        program, partitioner = _load(given)
        from xnnconfigs.tools.explain import explained

        ours = partitioner if both or not stock else None
        found = explained(program, ours, both or stock, profile, say)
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
        list[Path] | None, _many(metavar="FILE.pt", help="torch.save of one call's inputs.")
    ] = None,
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
        program, partitioner = _load(given)
        calls = [files.load_inputs(path) for path in inputs or ()]
        from xnnconfigs.tools.verify import verified

        result = verified(program, partitioner, calls, tolerance, cpu, say)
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
    """List the plugins and their configs."""
    with working():
        registry = _registry(skip, no_autoload)
        from xnnconfigs.tools import catalog
    if as_json:
        _print_json(plugins=catalog.entries(registry))
    else:
        catalog.print_table(registry)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="xnnconfigs")
