"""Inputs to try a program on: its example, the user's, and both ends of each dynamic range."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.compat.names import tree_flatten_spec, tree_leaves
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.sizes import LARGEST, Size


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
    elif not isinstance(call, tuple | list):
        args = (call,)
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


def checked(program: ExportedProgram, call: Any) -> list[Any]:
    """As `flat`, for a call whose tensors must have the program's dtypes and shapes."""
    leaves = flat(program, call)
    for node, given in zip(user_inputs(program), leaves, strict=True):
        if not fx.dtype(node):
            continue
        if not isinstance(given, torch.Tensor):
            raise InputError(f"the input {node.name} is a tensor, not a {type(given).__name__}")
        shape = fx.shape(node)
        sizes = zip(shape, given.shape, strict=False)
        fits = all(_allows(program, size, number) for size, number in sizes)
        if given.dtype != fx.dtype(node) or given.dim() != len(shape) or not fits:
            wanted = ", ".join(_described(program, size) for size in shape)
            raise InputError(
                f"the input {node.name} is {dtype_name(fx.tensors(node)[0].dtype)}[{wanted}], "
                f"not {dtype_name(given.dtype)}{list(given.shape)}"
            )
    return leaves


def user_inputs(program: ExportedProgram) -> list[Node]:
    placeholders = program.graph.find_nodes(op="placeholder")
    return placeholders[len(placeholders) - program.call_spec.in_spec.num_leaves :]


def _allows(program: ExportedProgram, size: Size, number: int) -> bool:
    if not fx.is_dynamic(size):
        return bool(size == number)
    bounds = program.range_constraints.get(size)
    return bounds is None or bool(number <= bounds.upper)


def _described(program: ExportedProgram, size: Size) -> str:
    bounds = program.range_constraints.get(size)
    if not fx.is_dynamic(size):
        return str(size)
    return f"at most {bounds.upper}" if bounds and bounds.upper < LARGEST else "any"


def example(program: ExportedProgram) -> list[Any] | None:
    return flat(program, program.example_inputs) if program.example_inputs else None


def laid_out(program: ExportedProgram, leaves: list[Any]) -> list[Any]:
    """Each tensor with the order of axes in memory that the program was exported with."""
    found = list(leaves)
    for index, (node, x) in enumerate(zip(user_inputs(program), leaves, strict=True)):
        if isinstance(x, torch.Tensor) and fx.dtype(node) and x.dim() == len(fx.shape(node)):
            fake = fx.tensors(node)[0]
            is_last = x.dim() == 4 and fake.dim_order() == (0, 2, 3, 1)
            layout = torch.channels_last if is_last else torch.contiguous_format
            found[index] = x.detach().contiguous(memory_format=layout)
    return found


@dataclass(frozen=True)
class _Axis:
    name: str
    value: int  # Of its symbol.


def _dynamic_axes(program: ExportedProgram, sample: list[Any]) -> dict[sympy.Symbol, _Axis]:
    found: dict[sympy.Symbol, _Axis] = {}
    for node, given in zip(user_inputs(program), sample, strict=True):
        for dim, size in enumerate(fx.shape(node) if fx.dtype(node) else ()):
            if fx.is_dynamic(size) and len(size.free_symbols) == 1:
                (symbol,) = size.free_symbols
                value = int(sympy.solve(size - given.shape[dim], symbol)[0])
                found.setdefault(symbol, _Axis(f"{node.name}.shape[{dim}]", value))
    return found


def symbol_values(program: ExportedProgram, sample: list[Any]) -> dict[sympy.Symbol, int]:
    return {symbol: axis.value for symbol, axis in _dynamic_axes(program, sample).items()}


def resized(
    program: ExportedProgram, sample: list[Any], changes: Mapping[sympy.Symbol, int]
) -> list[Any]:
    point = symbol_values(program, sample) | dict(changes)
    shapes = [fx.shape(node) if fx.dtype(node) else () for node in user_inputs(program)]
    sizes = [[int(sympy.sympify(n).subs(point)) for n in shape] for shape in shapes]
    return list(map(_resized, sample, sizes))


def range_ends(program: ExportedProgram, sample: list[Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each dynamic size in turn at its least and its greatest, with the others as in `sample`."""
    for symbol, axis in _dynamic_axes(program, sample).items():
        bounds = program.range_constraints[symbol]
        most = int(bounds.upper) if bounds.upper < LARGEST else axis.value  # As memory is planned.
        for end, value in (("least", max(int(bounds.lower), 1)), ("greatest", most)):
            if value != axis.value:
                yield (
                    f"{axis.name} at its {end}, {value}",
                    resized(program, sample, {symbol: value}),
                )


def _resized(x: Any, sizes: list[int]) -> Any:
    """Repeats the sample's own values, which are valid as ids. Positions count on."""
    for dim, size in enumerate(sizes):
        if size != x.shape[dim]:
            counts = (
                x.dtype == torch.int64 and x.shape[dim] > 1 and bool((x.diff(dim=dim) == 1).all())
            )
            laps, indices = torch.arange(size) // x.shape[dim], torch.arange(size) % x.shape[dim]
            offsets = (laps * x.shape[dim]).view(-1, *[1] * (x.dim() - dim - 1))
            x = x.index_select(dim, indices) + offsets if counts else x.index_select(dim, indices)
    return x
