"""Reads the XNNPACK graphs out of a .pte, ours or stock's."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from executorch.exir import schema
from executorch.exir.tensor import get_scalar_type

from xnnconfigs.compat.names import PTEFile, deserialize_pte_binary, flatbuffer_to_json
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.core.errors import printable
from xnnconfigs.runtime import manifest, signature
from xnnconfigs.runtime.manifest import Manifest
from xnnconfigs.runtime.signature import Argument, Signature, SizeRange

_NO_ID = 2**32 - 1
VERSION_GUARD = "ApproxGelu"
_SCALARS = (schema.Int, schema.Double, schema.Bool, schema.String)
_NARROW = ("BYTE", "CHAR", "HALF")


@dataclass
class Delegate:
    method: str
    index: int
    backend: str
    graph: dict[str, Any] | None  # As schema.fbs names things. None for another backend.
    place: str = ""  # "a branch" or "a loop", if it is called inside one.


def delegates(pte: bytes) -> list[Delegate]:
    return _delegates(deserialize_pte_binary(pte).program)


def _delegates(program: schema.Program) -> list[Delegate]:
    return [
        Delegate(
            plan.name,
            index,
            entry.id,
            _graph_of(program.backend_delegate_data[entry.processed.index].data)
            if entry.id == "XnnpackBackend"
            else None,
            _place_of(index, plan),
        )
        for plan in program.execution_plan
        for index, entry in enumerate(plan.delegates)
    ]


def _place_of(delegate: int, plan: schema.ExecutionPlan) -> str:
    """A jump back is a loop's, and a jump forward skips a branch."""
    steps = list(enumerate(each.instr_args for each in plan.chains[0].instructions))
    calls = [at for at, step in steps if getattr(step, "delegate_index", None) == delegate]
    jumps = [(at, s.destination_instruction) for at, s in steps if type(s) is schema.JumpFalseCall]
    if any(to <= call < at for at, to in jumps for call in calls):
        return "a loop"
    return "a branch" if any(at < call < to for at, to in jumps for call in calls) else ""


def _graph_of(blob: bytes) -> dict[str, Any]:
    """Without a last node that only keeps older runtimes from loading it."""
    graph = flatbuffer_to_json(blob)
    for last in graph.get("xnodes", [])[-1:]:
        result = last["xnode_union"].get("output_id", 0)
        if kind_of(last) == VERSION_GUARD and result not in graph.get("output_ids", []):
            graph["xnodes"].pop()
    return graph


@dataclass(frozen=True)
class Needs:
    """What an app must link to load a file."""

    backends: list[str]
    kernels: list[str]  # Such as "aten::add.out".


def needs(pte: bytes) -> Needs:
    return _needs(deserialize_pte_binary(pte).program)


def _needs(program: schema.Program) -> Needs:
    plans = program.execution_plan
    operators = (operator for plan in plans for operator in plan.operators)
    return Needs(
        sorted({entry.id for plan in plans for entry in plan.delegates}),
        sorted({f"{op.name}.{op.overload}".removesuffix(".") for op in operators}),
    )


def has_narrow_weights(pte: bytes) -> bool:
    """Whether it stores numbers in under 32 bits, for a delegate or for the fallback kernels."""
    program = deserialize_pte_binary(pte).program
    graphs = (delegate.graph or {} for delegate in _delegates(program))
    entries = (entry["xvalue_union"] for graph in graphs for entry in graph.get("xvalues", []))
    values = (entry.get("tensor_value", entry) for entry in entries)
    if any(v.get("constant_buffer_idx") and not v["datatype"].endswith("32") for v in values):
        return True
    tensors = (value.val for plan in program.execution_plan for value in plan.values)
    return any(getattr(t, "data_buffer_idx", 0) and t.scalar_type.name in _NARROW for t in tensors)


def kind_of(node: dict[str, Any]) -> str:
    return str(node["xnode_union_type"]).removeprefix("XNN")


def listing(delegate: Delegate) -> Iterator[str]:
    """One line for each input, node and output. Dynamic axes show their declared size."""
    place = f", in {delegate.place}" if delegate.place else ""
    title = printable(f"{delegate.method}, delegate {delegate.index}{place}: {delegate.backend}")
    if not (graph := delegate.graph):
        yield f"{title} (not shown)"
        return
    values = {}
    for entry in graph.get("xvalues", []):
        value = entry["xvalue_union"].get("tensor_value", entry["xvalue_union"])
        values[value.get("id_out", 0)] = value

    def typed(index: int) -> str:
        datatype = values[index]["datatype"].removeprefix("xnn_datatype_")
        return f"{datatype}{values[index].get('dims', [])}"

    def operand(index: int) -> str:
        return f"const {typed(index)}" if values[index].get("constant_buffer_idx") else f"%{index}"

    yield f"{title}, {len(graph.get('xnodes', []))} nodes"
    yield from (f"  input %{index}: {typed(index)}" for index in graph.get("input_ids", []))
    for node in graph.get("xnodes", []):
        fields = node["xnode_union"] | node.get("output_min_max", {})
        ids = {name: i for name, i in fields.items() if name.endswith("_id") and i != _NO_ID}
        results = [f"%{i}: {typed(i)}" for name, i in ids.items() if "output" in name]
        arguments = [operand(i) for name, i in ids.items() if "output" not in name]
        arguments += [
            f"{name}={value}"
            for name, value in fields.items()
            if not name.endswith("_id") and name != "num_dims" and (value or "output" in name)
        ]
        yield f"  {', '.join(results)} = {kind_of(node)}({', '.join(arguments)})"
    yield f"  output {', '.join(f'%{index}' for index in graph.get('output_ids', []))}"


@dataclass(frozen=True)
class Description:
    """What a file says about itself. Stock's files say only their inputs' greatest sizes."""

    manifest: Manifest | None
    methods: dict[str, Signature]
    constants: dict[str, list[Any]]
    """The results of the methods that only return numbers or strings."""


@dataclass(frozen=True)
class Contents:
    """All that `inspect` shows. Parsing copies the weights, so these come from one parse."""

    description: Description
    delegates: list[Delegate]
    needs: Needs


def contents(pte: bytes) -> Contents:
    whole = deserialize_pte_binary(pte)
    return Contents(_description(whole), _delegates(whole.program), _needs(whole.program))


def description(pte: bytes) -> Description:
    return _description(deserialize_pte_binary(pte))


def _description(whole: PTEFile) -> Description:
    plans, constants, methods = whole.program.execution_plan, {}, {}
    for plan in plans:
        taken, outputs = (
            [plan.values[at].val for at in side] for side in (plan.inputs, plan.outputs)
        )
        if not taken and all(isinstance(each, _SCALARS) for each in outputs):
            constants[plan.name] = [astuple(each)[0] for each in outputs]
        else:
            methods[plan.name] = Signature(
                _arguments("input", taken), _arguments("output", outputs)
            )
    named = whole.named_data
    if named and (entry := named.pte_data.get(signature.KEY)):
        recorded = signature.from_dict(json.loads(bytes(named.buffers[entry.buffer_index])))
        for name in recorded.keys() & methods.keys():
            inputs = map(_bounded, recorded[name].inputs, methods[name].inputs)
            methods[name] = Signature(list(inputs), recorded[name].outputs)
    found = Manifest.from_json(constants.pop(manifest.METHOD, [""])[0])
    return Description(found, methods, constants)


def _arguments(side: str, values: Sequence[Any]) -> list[Argument]:
    found = []
    for number, value in enumerate(values):
        kind, shape = type(value).__name__.lower(), None
        if isinstance(value, schema.Tensor):
            kind = dtype_name(get_scalar_type(value.scalar_type))
            is_fixed = value.shape_dynamism == schema.TensorShapeDynamism.STATIC
            shape = [n if is_fixed or n == 1 else SizeRange(0, n) for n in value.sizes]
        found.append(Argument(f"{side}_{number}", kind, shape))
    return found


def _bounded(recorded: Argument, planned: Argument) -> Argument:
    """An axis that was exported without a bound has the one that its memory was planned for."""
    if not recorded.shape or len(recorded.shape) != len(planned.shape or ()):
        return recorded
    shape = [
        size if isinstance(size, int) else replace(size, max=size.max or planned.most(axis))
        for axis, size in enumerate(recorded.shape)
    ]
    return replace(recorded, shape=shape)
