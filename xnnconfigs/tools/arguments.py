"""The options that commands share, and what their text means."""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import xnnconfigs
from xnnconfigs.core.errors import InputError
from xnnconfigs.runtime.toolchain import CPUS
from xnnconfigs.tools import files


def many(*flags: str, metavar: str, help: str) -> Any:
    return Option(*flags, metavar=metavar, help=f"{help} Repeatable.", show_default=False)


Model = Annotated[
    Path,
    Argument(metavar="MODEL.pt2", help="A program that torch.export.save wrote.", readable=False),
]
Names = list[str] | None
Enable = Annotated[Names, many(metavar="CONFIG", help="Switch a config on.")]
Disable = Annotated[Names, many(metavar="CONFIG", help="Switch a config off.")]
Skip = Annotated[Names, many("--disable-plugin", metavar="PLUGIN", help="Skip a plugin.")]
NoAutoload = Annotated[bool, Option("--no-autoload", help="Skip all installed plugins.")]
Bounds = Annotated[
    Names,
    many(
        "--size-bound",
        metavar="[NAME=]N",
        help="Give an upper bound to an unbacked size, or to all.",
    ),
]
Imports = Annotated[
    Names,
    many("--import", metavar="MODULE", help="Import a module that registers custom ops or types."),
]
Strict = Annotated[
    Names, many(metavar="OP|MODULE", help="Fail if this op or module is not delegated.")
]
Quantize = Annotated[
    Names,
    many(metavar="[MODULE=]int8|int4|float16", help="Quantize all layers, or those of one module."),
]
Calibration = Annotated[
    Path | None,
    Option(metavar="SAMPLES.pt", help="Calibration samples: a saved list of input tuples."),
]
MaxSize = Annotated[
    str | None, Option(metavar="SIZE", help="The size budget for mixed precision, such as 92MB.")
]
MaxLoss = Annotated[
    float | None, Option(help="Refuse a quantized file that loses more accuracy than this.")
]
Weights = Annotated[
    Path | None, Option(metavar="FILE.ptd", help="Write the weights to this separate file.")
]
Cpu = Annotated[
    str | None, Option(metavar="|".join(CPUS), help="Run the check on this emulated Arm processor.")
]
Page = Annotated[Path | None, Option("--html", help="Also write the report as an HTML page.")]
Profile = Annotated[
    bool,
    Option("--profile", help="Measure the report's costs with ETDump, instead of estimating them."),
]
KeepFloat = Annotated[Names, many(metavar="MODULE", help="Do not quantize this module.")]
RemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="Run the code that comes with the model.")
]
WeightsOfFile = Annotated[
    Path | None, Option(metavar="FILE.ptd", help="The .pte's weights, if they are not beside it.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on stdout.")]


def registry_of(skip: Names, no_autoload: bool) -> "xnnconfigs.Registry":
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


def image_size_of(given: str | None) -> tuple[int, int] | None:
    if given is None:
        return None
    sizes = given.lower().split("x")
    if len(sizes) > 2 or not all(size.isdecimal() for size in sizes):
        raise InputError(f"--image-size takes HEIGHTxWIDTH, as in 480x640, not {given}")
    return int(sizes[0]), int(sizes[-1])


def constant_method(given: str) -> tuple[str, object]:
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


def load(given: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The program and the partitioner's options, from the parameters that commands share."""
    files.check_pt2(given["model"])
    sys.path.append(os.getcwd())
    for module in given["imports"] or ():
        try:
            importlib.import_module(module)
        except Exception as error:
            raise InputError(f"cannot import {module}: {error}") from error
    options = options_of(given)
    if given["calibration"]:
        options["calibration"] = files.load_samples(given["calibration"])
    return files.load_program(given["model"]), options


def options_of(given: dict[str, Any]) -> dict[str, Any]:
    return {
        "size_bounds": _size_bounds(given.get("size_bound")),
        "registry": registry_of(given["skip"], given["no_autoload"]),
        "enable": given["enable"],
        "disable": given["disable"],
        "quantize": _formats(given["quantize"]),
        "max_size": given["max_size"],
        "max_loss": given["max_loss"],
        "keep_float": given["keep_float"],
        "strict": given.get("strict") or False,
    }
