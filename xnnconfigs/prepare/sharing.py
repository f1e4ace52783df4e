"""Buffers that several methods share. Each is lowered alone, and sees only its own writes."""

import warnings
from collections.abc import Collection, Mapping

import torch
from executorch.backends.transforms.utils import create_constant_placeholder, create_mutable_buffer
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node

from xnnconfigs.constants import SHARED_STATE, is_shared_state, stored

aten = torch.ops.aten


class StateLedger:
    """What the methods prepared so far do with their buffers."""

    def __init__(self) -> None:
        self._shapes: dict[str, torch.Size] = {}
        self._filled: set[str] = set()
        self._frozen: set[str] = set()

    @property
    def zero(self) -> set[str]:
        """The written buffers that start at zero."""
        return set(self._shapes) - self._filled

    def before_rewrites(self, program: ExportedProgram) -> None:
        _mark(program, _only_read(program) & set(self._shapes))
        buffers, written = _buffers(program), _written(program)
        for name in sorted(written & self._frozen):
            _warn(name, "an earlier method took it as a constant")
        self._frozen |= {n for n in _only_read(program) if not is_shared_state(buffers[n])}

    def after_rewrites(self, program: ExportedProgram) -> None:
        for name in _written(program) | (_only_read(program) & set(self._shapes)):
            data = stored(program, name)
            if self._shapes.setdefault(name, data.shape) != data.shape:
                _warn(name, "an earlier method stores it in another shape")
            if data.any():
                self._filled.add(name)


def share_state(programs: Mapping[str, ExportedProgram]) -> None:
    """Readies private, functional programs for a plan in which they share their buffers."""
    methods = list(programs.values())
    for number, name in enumerate(sorted(set().union(*map(_written, methods)))):
        users = [method for method in methods if name in _written(method) | _only_read(method)]
        if len(users) > 1 and any(stored(method, name).any() for method in users):
            for method in users:
                _start_once(method, name, number)
    written, read = (set().union(*map(find, methods)) for find in (_written, _only_read))
    for method in methods:
        _mark(method, written & read)


def _start_once(program: ExportedProgram, name: str, number: int) -> None:
    """Loading a method puts a buffer's first contents back, over what other methods wrote.

    So the buffer starts at zero, and a constant stands in for it until a flag says it was written.
    """
    graph, buffer, first = program.graph, _buffers(program)[name], stored(program, name)
    home = program.state_dict if name in program.state_dict else program.constants
    home[name] = torch.zeros_like(first)
    flag_name, unset = f"started_{number}", torch.zeros([1] * first.dim(), dtype=torch.bool)
    with graph.inserting_after(buffer):
        contents = create_constant_placeholder(
            program, graph, f"first_{number}", InputKind.BUFFER, first, True
        )
        if name in _written(program):
            flag = create_mutable_buffer(program, flag_name, unset)
        else:
            flag = create_constant_placeholder(
                program, graph, flag_name, InputKind.BUFFER, unset, True
            )
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        current = graph.call_function(aten.where.self, (flag, buffer, contents))
        raised = graph.call_function(aten.eq.Tensor, (flag, flag))
    current.meta["val"], raised.meta["val"] = buffer.meta["val"], flag.meta["val"]
    for old, new in ((buffer, current), (flag, raised)):
        old.replace_all_uses_with(new, lambda user: user not in (current, raised))
        for spec in program.graph_signature.output_specs:
            spec.arg = TensorArgument(new.name) if spec.arg.name == old.name else spec.arg
    program.graph_module.recompile()


def _buffers(program: ExportedProgram) -> dict[str, Node]:
    names = program.graph_signature.inputs_to_buffers
    placeholders = program.graph.find_nodes(op="placeholder")
    return {names[node.name]: node for node in placeholders if node.name in names}


def _written(program: ExportedProgram) -> set[str]:
    return set(program.graph_signature.buffers_to_mutate.values())


def _only_read(program: ExportedProgram) -> set[str]:
    return {name for name, node in _buffers(program).items() if node.users} - _written(program)


def _mark(program: ExportedProgram, names: Collection[str]) -> None:
    for name, node in _buffers(program).items():
        if name in names and (node.users or name in _written(program)):
            node.meta["custom"] = node.meta.get("custom", {}) | {SHARED_STATE: True}


def _warn(name: str, problem: str) -> None:
    warnings.warn(
        f"The methods cannot share the buffer {name!r}: {problem}. "
        "If they are meant to, use xnnconfigs.lower.",
        stacklevel=2,
    )
