"""What takes the room in a finished file, and in its planned memory."""

import re
from collections import Counter
from collections.abc import Iterable

import torch
from executorch.exir import ExecutorchProgramManager, memory
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.claims.claim import STORED
from xnnconfigs.compat.names import tree_leaves
from xnnconfigs.compat.segments import file_size
from xnnconfigs.report.model import Footprint, Part
from xnnconfigs.report.origins import origin_of

aten = torch.ops.aten
_PARTS = 5


def of(manager: ExecutorchProgramManager, programs: Iterable[ExportedProgram]) -> Footprint:
    stored: dict[str, Part] = {}  # By content or name, since methods share their constants.
    planned: Counter[str] = Counter()
    for program in programs:
        stored = _stored(program) | stored
        planned |= _planned(program)
    in_file: Counter[str] = Counter()
    for part in stored.values():
        in_file[part.name] += part.bytes
    plans = manager.executorch_program.execution_plan
    return Footprint(
        file_bytes=file_size(manager),
        planned_bytes=sum(sum(plan.non_const_buffer_sizes) for plan in plans),
        in_file=[Part(*entry) for entry in in_file.most_common(_PARTS)],
        in_memory=[Part(*entry) for entry in planned.most_common(_PARTS)],
    )


def _numberless(name: str) -> str:
    """Layers that differ by their number alone count as one."""
    return re.sub(r"(?<=[._])\d+(?=[._]|$)", "*", name)


def _place(node: Node) -> str:
    return _numberless(fx.module_of(node)) or origin_of(node).function


def _stored(program: ExportedProgram) -> dict[str, Part]:
    found = {}
    for module in program.graph_module.modules():
        if isinstance(module, LoweredBackendModule):
            graph = module.original_module.graph
            readers = {node.meta.get("debug_handle", 0): node for node in graph.nodes}
            for key, entry in graph.output_node().meta.get(STORED, {}).items():
                reader = readers.get(entry.debug_handle)
                found[key] = Part(_place(reader) if reader else "weights", entry.size)
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        tensor = node.meta.get("spec")
        if spec.target and node.users and getattr(tensor, "mem_id", 0) is None:
            found[spec.target] = Part(_place(next(iter(node.users))), tensor.allocated_memory)
    return found


def _planned(program: ExportedProgram) -> Counter[str]:
    """Buffers add up. Other tensors take turns in one place, so the largest counts."""
    buffers = program.graph_signature.inputs_to_buffers
    sizes: Counter[str] = Counter()
    seen = set()
    for node in program.graph.nodes:
        if not fx.dtype(node) or node.target in (memory.alloc, memory.view):
            continue
        for spec in tree_leaves(node.meta.get("spec")):
            if id(spec) in seen or spec.mem_id is None or node.target is aten.empty.out:
                continue
            seen.add(id(spec))
            if node.name in buffers:
                sizes[f"buffer {_numberless(buffers[node.name])}"] += spec.allocated_memory
            else:
                is_input = node.op == "placeholder"
                name = f"input {node.name}" if is_input else f"a result of {_place(node)}"
                sizes[name] = max(sizes[name], spec.allocated_memory)
    return sizes
