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
from xnnconfigs.tools.console import Exit, working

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
    str | None, Option(metavar="int8|int4|float16", help="Quantize linears and embedding tables.")
]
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


def _load(given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The program, and the partitioner's options, from the parameters that commands share."""
    files.check_pt2(given["model"])
    sys.path.append(os.getcwd())
    for module in given["imports"] or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"cannot import {module}: {error}") from error
    options = _options(given)
    xnnconfigs.ExtendedXnnpackPartitioner(**options)
    return files.load_program(given["model"]), options


def _options(given: dict[str, Any]) -> dict[str, Any]:
    return {
        "size_bounds": _size_bounds(given.get("size_bound")),
        "registry": _registry(given["skip"], given["no_autoload"]),
        "enable": given["enable"],
        "disable": given["disable"],
        "quantize": given["quantize"],
        "keep_float": given["keep_float"],
        "strict": given.get("strict") or False,
    }


@app.command()
def lower(
    model: Model,
    output: Annotated[Path | None, Option("-o", "--output", help="Default: MODEL.pte.")] = None,
    weights: Annotated[
        Path | None, Option(metavar="FILE.ptd", help="Write the weights there.")
    ] = None,
    constant: Annotated[
        Names, _many(metavar="NAME=JSON", help="Add a method that returns this.")
    ] = None,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    size_bound: Bounds = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    imports: Imports = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Lower a program to a .pte."""
    given = dict(locals())
    with working() as say:
        output = output or Path(model.parent, f"{model.stem}.pte")
        check_writable(output, model)
        if weights:
            check_writable(weights, model)
            if weights.resolve() == output.resolve():
                raise InputError(f"cannot write both the program and its weights to {output}")
        constants = dict(map(_constant_method, constant or ()))
        program, options = _load(given)
        from xnnconfigs.tools import ptd

        partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
        config = ptd.send_weights_out(program) if weights else None
        manager = xnnconfigs.lower(
            program,
            partitioner,
            constant_methods=constants or None,
            progress=say,
            backend_config=config,
        )
        if weights:
            ptd.write(manager, weights)
        write_atomically(output, manager.write_to_file)
    print(text.summary(partitioner.report))
    print(printable(f"wrote {output} and {weights}" if weights else f"wrote {output}"))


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
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Export a model from the hub or a folder to a .pte, and check it."""
    given = dict(locals())
    with working() as say:
        check_writable(output)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", str(not sys.stderr.isatty()))
        from xnnconfigs.hub.plan import Sizes
        from xnnconfigs.hub.run import Order, exported

        sizes = Sizes(capacity, chunk, batch)
        result = exported(
            Order(model, output, task, sizes, trust_remote_code, _options(given)), say
        )
    print("\n".join(map(printable, result.lines)))


@app.command()
def explain(
    model: Model,
    as_json: Json = False,
    stock: Annotated[
        bool, Option("--stock", help="Explain the stock partitioner instead.")
    ] = False,
    both: Annotated[bool, Option("--both", help="Explain ours and stock, side by side.")] = False,
    profile: Annotated[bool, Option("--profile", help="Measure costs with ETDump.")] = False,
    html: Annotated[Path | None, Option(help="Also write a self-contained page.")] = None,
    everything: Annotated[bool, Option("--all", help="List every node left outside.")] = False,
    enable: Enable = None,
    disable: Disable = None,
    strict: Strict = None,
    size_bound: Bounds = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    imports: Imports = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Say what is not delegated, why, and what it costs."""
    given = dict(locals())
    with working() as say:
        if html:
            check_writable(html, model)
        program, options = _load(given)
        from xnnconfigs.tools.explain import reports_on

        reports = reports_on(program, options, both or not stock, both or stock, profile, say)
        if html:
            write_atomically(html, lambda file: file.write(page(model.name, reports).encode()))
    if as_json:
        entries = [report.to_dict() for report in reports]
        print(json.dumps({"format_version": FORMAT_VERSION, "reports": entries}, indent=2))
    else:
        parts = [text.side_by_side(reports)] if both else []
        print(*parts, *(text.render(report, everything) for report in reports), sep="\n\n")


@app.command()
def verify(
    model: Model,
    inputs: Annotated[
        list[Path] | None, _many(metavar="FILE.pt", help="torch.save of one call's inputs.")
    ] = None,
    tolerance: Annotated[
        float | None, Option(min=0, help="As a share of the largest output.")
    ] = None,
    cpu: Annotated[
        str | None, Option(metavar="|".join(CPUS), help="Run on this emulated Arm.")
    ] = None,
    enable: Enable = None,
    disable: Disable = None,
    size_bound: Bounds = None,
    quantize: Quantize = None,
    keep_float: KeepFloat = None,
    imports: Imports = None,
    skip: Skip = None,
    no_autoload: NoAutoload = False,
) -> None:
    """Compare the lowered program with eager PyTorch."""
    given = dict(locals())
    with working() as say:
        program, options = _load(given)
        calls = [files.load_inputs(path) for path in inputs or ()]
        result = xnnconfigs.verify(
            program, calls, tolerance=tolerance, cpu=cpu, progress=say, **options
        )
    print(result)
    if not result:
        crashed = any(check.status == "crash" for check in result.checks)
        raise typer.Exit(Exit.CRASHED if crashed else Exit.CHECK_FAILED)


@app.command()
def inspect(model: Annotated[Path, Argument(metavar="MODEL.pte", readable=False)]) -> None:
    """Print each delegate's XNNPACK graph."""
    with working():
        data = files.read_pte(model)
        from xnnconfigs.runtime import pte

        try:
            delegates = pte.delegates(data)
        except Exception as error:
            raise InputError(f"{model} is truncated or damaged") from error
    print("\n\n".join("\n".join(pte.listing(d)) for d in delegates) or "no delegates")


@app.command()
def plugins(as_json: Json = False, skip: Skip = None, no_autoload: NoAutoload = False) -> None:
    """List the plugins and their configs."""
    with working():
        registry = _registry(skip, no_autoload)
        from xnnconfigs.tools import catalog
    if as_json:
        print(
            json.dumps(
                {"format_version": FORMAT_VERSION, "plugins": catalog.entries(registry)}, indent=2
            )
        )
    else:
        catalog.print_table(registry)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="xnnconfigs")
