"""The `xnnconfigs` command."""

import signal
import sys
from typing import Annotated

import typer
from typer import Option

import xnnconfigs
from xnnconfigs.core import heap
from xnnconfigs.tools.arguments import (
    Json,
    NoAutoload,
    Skip,
    registry_of,
)
from xnnconfigs.tools.commands import any_file, exports, programs
from xnnconfigs.tools.console import print_json, working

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


for _command in (
    exports.export,
    exports.run,
    programs.lower,
    programs.explain,
    programs.verify,
    any_file.bench,
    any_file.inspect,
):
    app.command()(_command)


@app.command()
def plugins(as_json: Json = False, skip: Skip = None, no_autoload: NoAutoload = False) -> None:
    """List the plugins, with their configs and tasks."""
    with working():
        registry = registry_of(skip, no_autoload)
        from xnnconfigs.tools import catalog

        registry.tasks()  # A plugin that fails here ends in one line.
    if as_json:
        print_json(plugins=catalog.entries(registry))
    else:
        catalog.print_table(registry)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    heap.allow_tuning()
    # As an exception, termination removes partial files and ends the runtime's process.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    app(prog_name="xnnconfigs")
