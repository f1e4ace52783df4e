"""Inputs to try a program on: its example, the user's, and both ends of each dynamic range."""

from collections.abc import Iterator, Mapping
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.compat.names import tree_flatten_spec, tree_leaves
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.sizes import LARGEST


def flat(program: ExportedProgram, call: Any) -> list[Any]:
    """One call's arguments in the order that the .pte takes them.

    A call is a tensor, a tuple of arguments, a dict of keywords, or `(args, kwargs)`.
    """
    args = call
    kwargs: Mapping[str, Any] = {}
    if isinstance(call, torch.Tensor):
        args = (call,)
    elif isinstance(call, Mapping):
        args, kwargs = (), call
    elif len(call) == 2 and isinstance(call[0], tuple) and isinstance(call[1], Mapping):
        args, kwargs = call
    spec, given = program.call_spec.in_spec, tree_leaves([args, kwargs])
    if len(given) != spec.num_leaves:
        raise InputError(
            f"the program takes {spec.num_leaves} inputs, and a call gives {len(given)}"
        )
    if not kwargs and len(args) == len(given) and not any(isinstance(a, Mapping) for a in args):
        return given  # Flat already, as for the .pte.
    try:
        return tree_flatten_spec((tuple(args), dict(kwargs)), spec)
    except (KeyError, IndexError, TypeError) as error:
        wanted = spec.unflatten(["..."] * spec.num_leaves)
        raise InputError(f"the program takes (args, kwargs) like {wanted}") from error


def example(program: ExportedProgram) -> list[Any] | None:
    return flat(program, program.example_inputs) if program.example_inputs else None


def range_ends(program: ExportedProgram, sample: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each dynamic size in turn at its least and its greatest, with the others as in `sample`."""
    nodes = program.graph.find_nodes(op="placeholder")[-len(sample) :]
    shapes = [fx.shape(node) if fx.dtype(node) else () for node in nodes]
    current: dict[sympy.Symbol, int] = {}
    names: dict[sympy.Symbol, str] = {}
    for node, shape, given in zip(nodes, shapes, sample, strict=True):
        for dim, size in enumerate(shape):
            if fx.is_dynamic(size) and len(size.free_symbols) == 1:
                (symbol,) = size.free_symbols
                current.setdefault(symbol, int(sympy.solve(size - given.shape[dim], symbol)[0]))
                names.setdefault(symbol, f"{node.name}.shape[{dim}]")
    for symbol, now in current.items():
        bounds = program.range_constraints[symbol]
        most = int(bounds.upper) if bounds.upper < LARGEST else now  # Memory is planned for this.
        for end, value in (("least", max(int(bounds.lower), 1)), ("greatest", most)):
            point = current | {symbol: value}
            sizes = [[int(sympy.sympify(n).subs(point)) for n in shape] for shape in shapes]
            if value != now:
                yield f"{names[symbol]} at its {end}, {value}", list(map(_resized, sample, sizes))


def _resized(x: Any, sizes: list[int]) -> Any:
    """Repeats the sample's own values, which are valid as ids. Positions count on."""
    for dim, size in enumerate(sizes):
        if size != x.shape[dim]:
            counts = (
                x.dtype == torch.int64 and x.shape[dim] > 1 and bool((x.diff(dim=dim) == 1).all())
            )
            laps, places = torch.arange(size) // x.shape[dim], torch.arange(size) % x.shape[dim]
            offsets = (laps * x.shape[dim]).view(-1, *[1] * (x.dim() - dim - 1))
            x = x.index_select(dim, places) + offsets if counts else x.index_select(dim, places)
    return x
