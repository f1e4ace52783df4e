"""Linears that share an input become one."""

from collections.abc import Hashable, Iterator
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import nn, randn
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, graph_pass, match, rewrite
from xnnconfigs.analysis.constants import value_of
from xnnconfigs.analysis.dtypes import are_alike
from xnnconfigs.configs.attention.lowerings import cached_attention
from xnnconfigs.configs.attention.tuning import TUNING
from xnnconfigs.configs.quantized.linears import ANY_LINEAR
from xnnconfigs.configs.samples import Net
from xnnconfigs.core.config import NodeRewrite

aten = torch.ops.aten


@graph_pass(*ANY_LINEAR, phase="clean-up")
def merged_linears(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Merges linears that read one input, such as a decoder's queries, keys and values.

        linear(x, q), linear(x, k)  ->  slices of linear(x, cat([q, k]))

    That pays for a few rows, because a step then wakes the threads and quantizes its input once
    instead of three times. So it applies to programs with a KV cache, and to a single row. A linear
    with over 1,024 outputs is not merged.
    """
    decodes = bool(whole.find_nodes(op="call_function", target=cached_attention.op))
    return partial(_merge_siblings, graph, decodes)


def _merge_siblings(graph: GraphEditor, decodes: bool, node: Node) -> Node | None:
    x = node.all_input_nodes[0]
    siblings = [n for n in x.users if n.users and fx.op(n) in ANY_LINEAR and n.args[0] is x]
    if node not in siblings or len(siblings) < 2 or not (decodes or _has_one_row(node)):
        return None
    if _is_wide(node):
        return None
    if obstacle := _obstacle(graph, node):
        raise Refusal(f"not merged with the other linears on its input: {obstacle}")
    mergeable = [n for n in siblings if not _is_wide(n) and not _obstacle(graph, n)]
    group = [each for each in mergeable if _kind(each) == _kind(node)]
    if len(group) < 2:
        if any(fx.op(each) is fx.op(node) for each in mergeable if each is not node):
            raise Refusal("not merged with the other linears on its input: their formats differ")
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


def _is_wide(node: Node) -> bool:
    outputs = fx.shape(fx.arguments(node)["weight"])[:-1]
    return len(outputs) != 1 or fx.is_dynamic(outputs[0]) or outputs[0] > TUNING.most_merged_outputs


def _obstacle(graph: GraphEditor, node: Node) -> str:
    """Why a linear must keep its own weights."""
    named = fx.arguments(node)
    weight, bias, scales = named["weight"], named["bias"], named.get("scales")
    if any(map(fx.is_quantization, node.all_input_nodes)):
        return "it is quantized statically"
    if not all(graph.is_own_constant(n) for n in (weight, bias, scales) if n):
        return "its weights are computed, read elsewhere too, or in a shared .ptd"
    if bias and (fx.shape(bias) != fx.shape(weight)[:1] or fx.dtype(bias) != fx.dtype(node)):
        return "its bias has another shape or dtype than its outputs"
    return ""


def _kind(node: Node) -> Hashable:
    """What linears must have in common."""
    named = fx.arguments(node)
    groups = named.get("scales") and fx.shape(named["scales"])[1]
    return fx.op(node), fx.dtype(named["weight"]), named.get("bits"), groups


def _has_one_row(node: Node) -> bool:
    return set(fx.shape(node)[:-1]) <= {1}


@rewrite(aten.add.Tensor, phase="clean-up")
def merged_sums(graph: GraphEditor, node: Node) -> Node | None:
    """Adds two merged linears before they are sliced, as with outlier channels or LoRA.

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
