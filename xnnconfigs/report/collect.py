"""Turns a partitioned graph into the report's records."""

from collections import Counter
from collections.abc import Callable

from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.builder.core import dtype_name
from xnnconfigs.partition.claims import Denial
from xnnconfigs.partition.upstream import size_refusal, unclaimed_refusal
from xnnconfigs.refusal import Cause, Refusal
from xnnconfigs.report.cost import estimate
from xnnconfigs.report.model import Leftover, Stretch
from xnnconfigs.sizes import size_of

_DENIED = "xnnconfigs.denied"


def remember_denial(node: Node, denial: Denial) -> None:
    """Notes a refusal on an ATen node. The ops that it decomposes into inherit the note."""
    refusal = denial.refusal
    note = [fx.op_name(node), denial.config, str(refusal.cause), refusal.reason, refusal.advice]
    node.meta["custom"] = {_DENIED: note} | node.meta.get("custom", {})


def denial_of(node: Node, own: Denial | None) -> Denial:
    if note := (node.meta.get("custom") or {}).get(_DENIED):
        op, config, cause, reason, advice = note
        whole = "" if op == fx.op_name(node) else f"it is part of {op}, refused because "
        return Denial(config, Refusal(whole + reason, Cause(cause), advice))
    unbounded = size_refusal(node)
    if not own and unbounded and unbounded.cause is Cause.UNBOUNDED_SIZE:
        return Denial(None, unbounded)
    return own or Denial(None, unclaimed_refusal(node))


def runs_at_all(node: Node) -> bool:
    """False for assertions, which are not emitted, and for bookkeeping."""
    name = fx.base_name(node)
    if name.startswith(("_assert", "sym_constrain")) or name in (
        "getitem",
        "executorch_call_delegate",
    ):
        return False
    return bool(fx.tensors(node)) or any(u.op == "output" or runs_at_all(u) for u in node.users)


def module_of(node: Node) -> str:
    stack = node.meta.get("nn_module_stack") or {}
    paths = (str(path) for path, _ in reversed(stack.values()))
    return next((path for path in paths if not path.startswith("_empty_nn_module_stack")), "")


def record(nodes: list[Node], delegated: bool, denial: Callable[[Node], Denial]) -> list[Stretch]:
    """The record of one stretch, unless nothing in it runs."""
    nodes = list(filter(runs_at_all, nodes))
    leftovers = [] if delegated else [_leftover(node, denial(node)) for node in nodes]
    costs = (estimate(n, True) for n in nodes) if delegated else (n.cost_us for n in leftovers)
    ops = dict(Counter(map(fx.op_name, nodes)))
    names = [node.name for node in nodes]
    return [Stretch(delegated, sum(costs), ops, names, leftovers)] if nodes else []


def _leftover(node: Node, denial: Denial) -> Leftover:
    return Leftover(
        name=node.name,
        op=fx.op_name(node),
        inputs=[text for source in node.all_input_nodes for text in _types(source)],
        outputs=_types(node),
        module=module_of(node),
        source=fx.source_line(node),
        config=denial.config,
        cause=denial.refusal.cause,
        reason=denial.refusal.reason,
        advice=denial.refusal.advice,
        cost_us=estimate(node, False),
    )


def _types(node: Node) -> list[str]:
    def spelled(size: object) -> str:
        size = size_of(size)
        names = {s: type(s)(fx.origin(node, s)[0]) for s in fx.data_symbols([size])}
        return str(size.xreplace(names) if names else size)

    return [
        f"{dtype_name(t.dtype)}[{', '.join(map(spelled, t.shape))}]" for t in fx.tensors(node)
    ] or ["number"]
