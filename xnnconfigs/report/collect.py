"""Turns a partitioned graph into the report's records."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.graph import behind
from xnnconfigs.claims.claim import Denial, inherited_denial
from xnnconfigs.claims.upstream.answers import size_refusal, unclaimed_refusal
from xnnconfigs.compat.kernels import has_kernel
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core.composite import DEFINITIONS
from xnnconfigs.core.dtypes import dtype_name
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.core.sizes import data_symbols, size_of
from xnnconfigs.report import blame
from xnnconfigs.report.cost import estimate
from xnnconfigs.report.model import Leftover, NearMiss, Stretch
from xnnconfigs.report.origins import origin_of, plugin_for

_SPARED = Denial(
    "kv_cache",
    Refusal("it writes or reads a cache where it lies", Cause.COST, "Nothing: no cache is copied."),
)


def _denial_of(node: Node, own: Denial | None) -> Denial:
    if denial := inherited_denial(node, own):
        return denial
    unbounded = size_refusal(node)
    if unbounded and unbounded.cause is Cause.UNBOUNDED_SIZE:
        return Denial(None, unbounded)
    return Denial(None, unclaimed_refusal(node))


def runs_at_all(node: Node) -> bool:
    """False for assertions, which are not emitted, and for bookkeeping."""
    if fx.op(node) in (operator.getitem, executorch_call_delegate):
        return False
    readers = behind(node, lambda n: () if fx.tensors(n) else n.users)
    return any(fx.tensors(reader) or reader.op == "output" for reader in readers)


class CallRun(Protocol):
    """Calls that run one after another, in one delegate or on fallback kernels."""

    nodes: list[Node]
    delegated: bool


def records(
    runs: Sequence[CallRun],
    own_denial: Callable[[Node], Denial | None],
    spared: Collection[Node] = (),
    missing_plugins: Collection[str] = (),
) -> list[Stretch]:
    """The record of each run of a method in which something runs. `spared` nodes copy no cache."""
    leftovers = {}
    for node in (n for run in runs if not run.delegated for n in run.nodes if runs_at_all(n)):
        denial = _SPARED if node in spared else _denial_of(node, own_denial(node))
        leftovers[node] = _leftover(node, denial, estimate(node, False, node in spared))
        if (plugin := plugin_for(origin_of(node))) in missing_plugins:
            leftovers[node].advice = f"Install the plugin xnnconfigs-{plugin}, which takes this op."
    blamed = blame.culprits(leftovers, spared)
    for node, culprit in blamed.items():
        leftovers[node].charged_to = culprit.name
    inside = {node for run in runs if run.delegated for node in run.nodes}
    for run in runs:
        if not run.delegated:
            blame.charge_cut(run.nodes, inside, leftovers, blamed, spared)
    stretches = (_stretch(run, leftovers) for run in runs)
    return [stretch for stretch in stretches if stretch.nodes]


def _stretch(run: CallRun, leftovers: Mapping[Node, Leftover]) -> Stretch:
    nodes = list(filter(runs_at_all, run.nodes))
    own = [leftovers[node] for node in nodes if node in leftovers]
    costs = [estimate(node, True) for node in nodes] if run.delegated else [n.cost_us for n in own]
    ops = dict(Counter(map(fx.op_name, nodes)))
    return Stretch(run.delegated, sum(costs), ops, [node.name for node in nodes], own)


def taken_from_earlier_partitioners(program: ExportedProgram) -> list[str]:
    """A note, if another backend has delegates here and our rewrites hid calls from it."""
    children = program.graph_module.children()
    backends = sorted({str(each.backend_id) for each in children if hasattr(each, "backend_id")})
    ours = (n for n in program.graph.nodes if fx.is_opaque(n) or fx.op(n) in DEFINITIONS)
    hidden = sorted({origin_of(node).function for node in ours})
    if not backends or not hidden:
        return []
    return [
        f"Our rewrites ran before the partitioner of {' and '.join(backends)}, and took from it "
        f"{', '.join(hidden)}. To let it choose first, call xnnconfigs.lower(program, [it, ours])."
    ]


def near_miss(node: Node, denial: Denial) -> NearMiss:
    return NearMiss(
        config=denial.config or "",
        op=fx.op_name(node),
        module=fx.module_of(node),
        source=fx.source_line(node),
        cause=denial.refusal.cause,
        reason=denial.refusal.reason,
        advice=denial.refusal.advice,
    )


def _can_run(node: Node) -> bool:
    op = fx.op(node)
    if not isinstance(op, OpOverload) or not fx.tensors(node):
        return True
    return not fx.is_opaque(node) and has_kernel(op)


def _leftover(node: Node, denial: Denial, cost: float) -> Leftover:
    return Leftover(
        name=node.name,
        op=fx.op_name(node),
        inputs=[text for source in node.all_input_nodes for text in _types(source)],
        outputs=_types(node),
        module=fx.module_of(node),
        source=fx.source_line(node),
        config=denial.config,
        cause=denial.refusal.cause,
        reason=denial.refusal.reason,
        advice=denial.refusal.advice,
        cost_us=cost,
        has_kernel=_can_run(node),
        called=origin_of(node).function,
    )


def _types(node: Node) -> list[str]:
    def written(size: object) -> str:
        size = size_of(size)
        names = {s: type(s)(fx.origin(node, s)[0]) for s in data_symbols([size])}
        return str(size.xreplace(names) if names else size)

    return [
        f"{dtype_name(t.dtype)}[{', '.join(map(written, t.shape))}]" for t in fx.tensors(node)
    ] or ["number"]
