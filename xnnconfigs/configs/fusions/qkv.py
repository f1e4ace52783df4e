"""Linears that share an input become one."""

from collections.abc import Hashable, Iterator
from itertools import accumulate, pairwise

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.analysis.constants import value_of
from xnnconfigs.analysis.dtypes import are_alike
from xnnconfigs.configs.attention.lowerings import cached_attention
from xnnconfigs.configs.attention.tuning import TUNING
from xnnconfigs.configs.quantization.linears import ANY_LINEAR
from xnnconfigs.configs.samples import Net

aten = torch.ops.aten


@rewrite(*ANY_LINEAR, phase="clean-up")
def merged_linears(graph: GraphEditor, node: Node) -> Node | None:
    """Linears on one input, such as a decoder's queries, keys and values, become one.

        linear(x, q), linear(x, k)  ->  slices of linear(x, cat([q, k]))

    That pays for a few rows, where a step waits for the threads and quantizes its input once
    instead of thrice. So it applies to programs with a KV cache, and to a single row. A linear
    with over 1,024 outputs stays alone.
    """
    x, kind = node.all_input_nodes[0], _kind(graph, node)
    if kind is None or not node.users or not _has_few_rows(graph, node):
        return None
    group = [user for user in x.users if user.users and _kind(graph, user) == kind]
    group = [user for user in group if user.args[0] is x]
    if len(group) < 2:
        return None
    named = [fx.arguments(member) for member in group]
    widths = [fx.shape(member)[-1] for member in group]
    joined = dict(named[0])
    for name in {"weight", "scales"} & joined.keys():
        joined[name] = graph.constant(torch.cat([value_of(graph, each[name]) for each in named]))
    if any(each["bias"] for each in named):
        biases = [
            value_of(graph, each["bias"]) if each["bias"] else torch.zeros(width)
            for each, width in zip(named, widths, strict=True)
        ]
        joined["bias"] = graph.constant(torch.cat(biases).to(node.meta["val"].dtype))
    merged = graph.call(fx.op(node), *joined.values())
    for member, ends in zip(group, pairwise(accumulate(widths, initial=0)), strict=True):
        graph.replace(member, graph.call(aten.slice.Tensor, merged, -1, *ends))
    return node


def _kind(graph: GraphEditor, node: Node) -> Hashable | None:
    """What linears must have in common. None for one that must keep its own weights."""
    if fx.op(node) not in ANY_LINEAR or any(map(fx.is_quantization, node.all_input_nodes)):
        return None
    named = fx.arguments(node)
    weight, bias, scales = named["weight"], named["bias"], named.get("scales")
    if not all(graph.is_own_constant(n) for n in (weight, bias, scales) if n):
        return None
    outputs = fx.shape(weight)[:-1]
    if len(outputs) != 1 or outputs[0] > TUNING.most_merged_outputs:
        return None
    if bias and (fx.shape(bias) != outputs or fx.dtype(bias) != fx.dtype(node)):
        return None
    return fx.op(node), fx.dtype(weight), named.get("bits"), scales and fx.shape(scales)[1]


def _has_few_rows(graph: GraphEditor, node: Node) -> bool:
    def decodes() -> bool:
        return bool(node.graph.find_nodes(op="call_function", target=cached_attention.op))

    return set(fx.shape(node)[:-1]) <= {1} or graph.once("decodes", decodes)


@rewrite(aten.add.Tensor, phase="clean-up")
def merged_sums(graph: GraphEditor, node: Node) -> Node | None:
    """Two merged linears are added before they are cut, as with outlier channels or LoRA.

    a[..., i:j] + b[..., i:j]  ->  (a + b)[..., i:j]
    """
    for first, second in match.sum(node):
        if not all(fx.op(x) is aten.slice.Tensor and len(x.users) == 1 for x in (first, second)):
            return None
        (a, *index), (b, *other) = (fx.arguments(x).values() for x in (first, second))
        are_linears = fx.op(a) in ANY_LINEAR and fx.op(b) in ANY_LINEAR and are_alike(a, b)
        if are_linears and index == other and len(a.users) == len(b.users) > 1:
            total = graph.call(aten.add.Tensor, *sorted((a, b)))
            return graph.call(aten.slice.Tensor, total, *index)
    return None


# Cases.


@merged_linears.cases
def _merged_linears() -> Iterator[Case]:
    gate, up = nn.Linear(8, 6), nn.Linear(8, 6, bias=False)
    gated = Net(lambda m, x: m.gate(x).sigmoid() * m.up(x), gate=gate, up=up)
    yield Case(gated, randn(1, 1, 8), nodes={"FullyConnected": 1}, traps=False)


@merged_sums.cases
def _merged_sums() -> Iterator[Case]:
    weights = [(randn(width, 8), randn(width, 2)) for width in (6, 3)]

    def adapted(x: torch.Tensor, y: torch.Tensor) -> list[torch.Tensor]:
        return [(aten.linear(x, a) + aten.linear(y, b)).sin() for a, b in weights]

    nodes = {"FullyConnected": 2, "Add": 1}
    yield Case(adapted, (randn(1, 8), randn(1, 2)), nodes=nodes, traps=False)
