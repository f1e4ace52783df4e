"""Buffers that several methods share. Each is lowered alone, and sees only its own writes."""

from collections.abc import Collection, Mapping

import torch
from executorch.backends.transforms.utils import create_constant_placeholder, create_mutable_buffer
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, TensorArgument
from torch.fx import Node

from xnnconfigs.analysis.program_state import stored
from xnnconfigs.core import marks
from xnnconfigs.core.errors import LoweringError, printable, warn

aten = torch.ops.aten
_SHARED = (
    "The methods share the buffer {name!r}, but on Android, on iOS and in a default Module each "
    "would get its own copy. Use one method, or pass the tensor from one method to the next. Or, "
    "for a Module made with share_memory_arenas=true, pass backend_config=ExecutorchBackendConfig("
    "memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True))."
)


class StateLedger:
    """What the methods prepared so far do with their buffers."""

    def __init__(self) -> None:
        self._shapes: dict[str, torch.Size] = {}
        self._frozen: set[str] = set()

    def before_rewrites(self, program: ExportedProgram) -> None:
        _mark(program, _only_read(program) & set(self._shapes))
        buffers, written = _buffers(program), _written(program)
        for name in sorted(written & self._frozen):
            _warn_of_unshared(name, "an earlier method took it as a constant")
        self._frozen |= {n for n in _only_read(program) if not marks.SHARED_STATE.of(buffers[n])}

    def after_rewrites(self, program: ExportedProgram) -> None:
        for name in _written(program) | (_only_read(program) & set(self._shapes)):
            shape = stored(program, name).shape
            if self._shapes.setdefault(name, shape) != shape:
                _warn_of_unshared(name, "an earlier method stores it in another shape")


def share_state(programs: Mapping[str, ExportedProgram], may_share: bool) -> None:
    """Readies private, functional programs for a plan in which they share their buffers."""
    methods = list(programs.values())
    for number, name in enumerate(sorted(set().union(*map(_written, methods)))):
        users = [method for method in methods if name in _written(method) | _only_read(method)]
        if len(users) < 2:
            continue
        if not may_share:
            raise LoweringError(printable(_SHARED.format(name=name)))
        if any(stored(method, name).any() for method in users):
            for method in users:
                _start_once(method, name, number)
    written = set().union(*map(_written, methods))
    read = set().union(*map(_only_read, methods))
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
            if spec.arg.name == old.name:
                spec.arg = TensorArgument(new.name)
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
            marks.SHARED_STATE.put(node, True)


def _warn_of_unshared(name: str, problem: str) -> None:
    warn(
        f"The methods cannot share the buffer {name!r}: {problem}. "
        "If they are meant to, use xnnconfigs.lower."
    )
