"""Makes each tensor that is written inside a branch or a loop a constant of the program.

torch.export leaves `torch.tensor(0)` in the body, where no later trace can read it.
"""

import copy

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.analysis.control_flow import bodies_of, control_flow_in
from xnnconfigs.compat.names import detect_fake_mode
from xnnconfigs.pipeline.prepare.copies import copied_graph, with_graph


def with_body_constants_lifted(program: ExportedProgram) -> ExportedProgram:
    bodies = (each for each in program.graph_module.modules() if isinstance(each, GraphModule))
    if not any(map(_tensors_in, bodies)):
        return program
    program = with_graph(program, copied_graph(program), copy.deepcopy(program.graph_signature))
    module, specs = program.graph_module, program.graph_signature.input_specs
    count = sum(spec.kind is not InputKind.USER_INPUT for spec in specs)
    first_input = list(module.graph.nodes)[count]
    for number, (node, data) in enumerate(_lift(module, first_input).items()):
        specs.insert(
            count + number,
            InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), node.name),
        )
        program.constants[node.name] = data
    return program


def _tensors_in(module: GraphModule) -> dict[Node, torch.Tensor]:
    attributes = {n: getattr(module, str(n.target)) for n in module.graph.find_nodes(op="get_attr")}
    return {node: data for node, data in attributes.items() if isinstance(data, torch.Tensor)}


def _lift(module: GraphModule, place: Node) -> dict[Node, torch.Tensor]:
    """Returns the new inputs, which it adds before `place`."""
    lifted = {}

    def add(data: torch.Tensor) -> Node:
        node = _add_input(module, place, data)
        lifted[node] = data
        return node

    for call in control_flow_in(module.graph):
        bodies = list(map(copy.deepcopy, bodies_of(call, module)))
        names = [n.target for n in call.all_input_nodes if n.op == "get_attr"]
        operands: list[torch.Tensor] = []
        for name, body in zip(names, bodies, strict=False):
            setattr(module, str(name), body)
            for data in operands:  # All bodies of a call take the same operands.
                _add_input(body, _first_call(body), data)
            own = list(_lift(body, _first_call(body)).values())
            for earlier in bodies[: bodies.index(body)]:
                for data in own:
                    _add_input(earlier, _first_call(earlier), data)
            operands += own
        shared = call.args[-1]
        assert isinstance(shared, tuple | list)
        call.args = (*call.args[:-1], type(shared)([*shared, *map(add, operands)]))
    for node, data in _tensors_in(module).items():
        node.replace_all_uses_with(add(data))
        module.graph.erase_node(node)
    for name, _ in list(module.named_buffers(recurse=False)):
        delattr(module, name)
    module.recompile()
    return lifted


def _first_call(body: GraphModule) -> Node:
    return next(node for node in body.graph.nodes if node.op != "placeholder")


def _add_input(module: GraphModule, place: Node, data: torch.Tensor) -> Node:
    mode = detect_fake_mode([x for node in module.graph.nodes for x in fx.tensors(node)])
    assert mode
    with module.graph.inserting_before(place):
        node = module.graph.placeholder("c_body_constant")
    node.target, node.meta["val"] = node.name, mode.from_tensor(data, static_shapes=True)
    module.recompile()
    return node
