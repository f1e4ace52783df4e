"""Reads the XNNPACK graphs out of a .pte, ours or stock's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from executorch.exir import schema

from xnnconfigs.compat.names import deserialize_pte_binary, flatbuffer_to_json
from xnnconfigs.core.errors import printable

_NO_ID = 2**32 - 1
VERSION_GUARD = "ApproxGelu"
_NARROW = ("BYTE", "CHAR", "HALF")


@dataclass(frozen=True)
class Names:
    """Of a method's inputs and outputs."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()


@dataclass
class Delegate:
    method: str
    index: int
    backend: str
    graph: dict[str, Any] | None  # As schema.fbs names things. None for another backend.
    place: str = ""  # "a branch" or "a loop", if it is called inside one.


def delegates(pte: bytes) -> list[Delegate]:
    program = deserialize_pte_binary(pte).program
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
    plans = deserialize_pte_binary(pte).program.execution_plan
    operators = (operator for plan in plans for operator in plan.operators)
    return Needs(
        sorted({entry.id for plan in plans for entry in plan.delegates}),
        sorted({f"{op.name}.{op.overload}".removesuffix(".") for op in operators}),
    )


def has_narrow_weights(pte: bytes) -> bool:
    """Whether it stores numbers in under 32 bits, for a delegate or for the fallback kernels."""
    graphs = (delegate.graph or {} for delegate in delegates(pte))
    entries = (entry["xvalue_union"] for graph in graphs for entry in graph.get("xvalues", []))
    values = (entry.get("tensor_value", entry) for entry in entries)
    if any(v.get("constant_buffer_idx") and not v["datatype"].endswith("32") for v in values):
        return True
    plans = deserialize_pte_binary(pte).program.execution_plan
    tensors = (value.val for plan in plans for value in plan.values)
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
