"""Reads each method's signature from the programs, before they are lowered."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.inputs import user_inputs
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.core.routine import Branch, RegionCall, Routines, Slot, steps_in
from xnnconfigs.core.sizes import LARGEST, Size
from xnnconfigs.pipeline.request import LoweringRequest
from xnnconfigs.runtime.signature import Argument, Names, Signature, SizeRange

_SYMBOLIC = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}


def signatures_of(request: LoweringRequest) -> dict[str, Signature]:
    found = {}
    for method in request.methods:
        traced = _of_method(method, request.programs, request.linking.routines)
        if request.checks.reference:  # torch turns an export's least size of 1 into 2.
            traced = Signature([*map(_from_one, traced.inputs)], [*map(_from_one, traced.outputs)])
        names = request.names.get(method, Names())
        found[method] = Signature(
            _renamed(traced.inputs, names.inputs), _renamed(traced.outputs, names.outputs)
        )
    return found


def _from_one(argument: Argument) -> Argument:
    shape = argument.shape and [
        replace(size, min=1) if isinstance(size, SizeRange) and size.min == 2 else size
        for size in argument.shape
    ]
    return replace(argument, shape=shape)


def _renamed(arguments: list[Argument], names: Sequence[str]) -> list[Argument]:
    named = [replace(each, name=name) for each, name in zip(arguments, names, strict=False)]
    return named + arguments[len(named) :]


def _of_method(name: str, programs: Mapping[str, ExportedProgram], routines: Routines) -> Signature:
    """A routine's values are as the last region that takes or makes them declares them."""
    if name not in routines:
        return _of_program(programs[name])
    routine, declared = routines[name], dict[Slot, Argument]()
    steps = list(steps_in(routine.body))
    for step in (each for each in steps if isinstance(each, RegionCall)):
        called = _of_method(step.region, programs, routines)
        declared |= dict(zip(step.inputs, called.inputs, strict=False))
        declared |= dict(zip(step.outputs, called.outputs, strict=False))
    for branch in (each for each in reversed(steps) if isinstance(each, Branch)):
        declared |= dict(
            zip(branch.outputs, map(declared.__getitem__, branch.then.results), strict=True)
        )
    inputs, outputs = routine.inputs, routine.body.results
    return Signature([declared[slot] for slot in inputs], [declared[slot] for slot in outputs])


def _of_program(program: ExportedProgram) -> Signature:
    """The runtime returns the inputs that a method writes to, and then its results."""
    inputs = [_argument(program, node.name, node) for node in user_inputs(program)]
    names, outputs = iter(_result_names(program)), []
    specs = program.graph_signature.output_specs
    for spec, node in zip(specs, fx.results(program.graph), strict=True):
        if spec.kind == OutputKind.USER_INPUT_MUTATION:
            outputs.append(_argument(program, str(spec.target), node))
        elif spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(_argument(program, next(names), node))
    return Signature(inputs, outputs)


def _result_names(program: ExportedProgram) -> list[str]:
    """Returns the keys of a dict or the fields of a record, and else numbers the results."""
    structure = program.call_spec.out_spec
    names = [f"output_{number}" for number in range(structure.num_leaves)]
    if structure.is_leaf() or not isinstance(keys := structure.context, list | tuple):
        return names
    is_flat = len(keys) == len(names) and all(isinstance(key, str) for key in keys)
    return list(keys) if is_flat else names


def _argument(program: ExportedProgram, name: str, node: Any) -> Argument:
    value = node.meta.get("val") if isinstance(node, Node) else node
    if not isinstance(value, torch.Tensor):
        return Argument(name, _SYMBOLIC.get(type(value), type(value).__name__), None)
    shape = [_limits(program, node, size) for size in fx.shape(node)]
    return Argument(name, dtype_name(value.dtype), shape)


def _limits(program: ExportedProgram, node: Node, size: Size) -> int | SizeRange:
    if not fx.is_dynamic(size):
        return int(size)
    least, most = fx.size_range(node, size)
    if declared := program.range_constraints.get(size):
        least = int(max(declared.lower, 0))
        most = int(declared.upper) if declared.upper < LARGEST else most
    return SizeRange(max(int(least), 0), None if most is None else int(most))
