"""Chooses the convolutions that get Winograd's form."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product, starmap

import torch
from torch import nn, randn
from torch.fx import Graph, Node

from xnnconfigs import Case, Cause, GraphEditor, Refusal, fx, graph_pass
from xnnconfigs.analysis import dynamic_range
from xnnconfigs.analysis.batch_norms import BATCH_NORM, folded_norm
from xnnconfigs.analysis.layers import CONVOLUTIONS, convolution_of
from xnnconfigs.configs.samples import varying
from xnnconfigs.configs.winograd import tiles
from xnnconfigs.configs.winograd.cost import Cost
from xnnconfigs.configs.winograd.lowering import transformed, winograd_convolution
from xnnconfigs.core import marks
from xnnconfigs.core.config import NodeRewrite

aten = torch.ops.aten
_MOST_GROWTH = 0.25
_MOST_BIAS = 64  # A sum starts at its bias, so each term is rounded to the bias's digits.
_CLAMPS = {aten.relu.default: (0.0, math.inf), aten.relu6.default: (0.0, 6.0)}


@dataclass(frozen=True)
class _Upgrade:
    """From a convolution's present form to a faster one."""

    node: Node
    cost: Cost
    gain: float
    added_bytes: int


@graph_pass(*CONVOLUTIONS, phase="clean-up", requires=["winograd_convolution"])
def winograd(graph: GraphEditor, whole: Graph) -> NodeRewrite:
    """Computes a float 3 x 3 convolution by Winograd's method, with up to 4 times fewer products.

        clamp(batch_norm(conv(x, w)))  ->  winograd_convolution(x, transformed w, bias, limits)

    The picture must have a fixed size. A huge value or a NaN spoils its whole tile. So by default
    this applies only where the input is bounded, as bytes and a processor's pixels are, or where a
    global pooling follows. The file then grows by at most a quarter. With `enable=["winograd"]` it
    applies wherever it pays.
    """
    is_forced = graph.is_enabled("winograd")
    paying = [node for node in whole.nodes if any(cost.pays for cost in _costs(graph, node))]
    safe = paying if is_forced or not paying else _safe(graph, whole, paying)
    chosen = _chosen(graph, whole, safe, is_forced)
    return partial(_rewritten, graph, paying, safe, chosen)


def _rewritten(
    graph: GraphEditor, paying: list[Node], safe: list[Node], chosen: dict[Node, Cost], node: Node
) -> Node | None:
    found = convolution_of(node)
    if not found or node not in paying:
        return None
    if node not in safe:
        reason = "not in Winograd's form: a huge input value or a NaN would spoil its neighbours"
        advice = 'If the inputs hold no such values, pass enable=["winograd"] (--enable winograd).'
        raise Refusal(reason, Cause.SWITCHED_OFF, advice)
    if node not in chosen:
        advice = 'For a faster and larger file, pass enable=["winograd"] (--enable winograd).'
        reason = "not in Winograd's form: the file would grow by more than a quarter"
        raise Refusal(reason, Cause.SWITCHED_OFF, advice)
    last, weight, bias = _with_batch_norm(graph, node)
    last, limits = _with_clamp(last)
    filters = transformed(weight, chosen[node].tile, chosen[node].is_square)
    if not filters.isfinite().all():
        raise Refusal("not in Winograd's form: a weight is not finite there")
    operands = [None if data is None else graph.constant(data) for data in (filters, bias)]
    result = graph.fuse(winograd_convolution, found.x, *operands, found.padding, *limits)
    graph.replace(last, result)
    return node


def _safe(graph: GraphEditor, whole: Graph, convolutions: list[Node]) -> list[Node]:
    """Returns the convolutions whose tiles cannot show in a result."""
    bounded, pooled = dynamic_range.bounded(graph, whole), dynamic_range.pooled_whole(whole)
    return [node for node in convolutions if node.args[0] in bounded or node in pooled]


def _chosen(
    graph: GraphEditor, whole: Graph, nodes: list[Node], is_forced: bool
) -> dict[Node, Cost]:
    """Spends the room in the file on the steps that gain most by byte."""
    stored = (graph.value(node) for node in whole.find_nodes(op="placeholder") if node.users)
    room = _MOST_GROWTH * sum(data.nbytes for data in stored if data is not None and data.dim() > 1)
    room = math.inf if is_forced else room
    options = [(node, cost) for node in nodes for cost in _candidates(graph, node, is_forced)]
    chosen: dict[Node, Cost] = {}

    def step(node: Node, cost: Cost) -> _Upgrade:
        earlier = chosen.get(node)
        added = cost.added_numbers - (earlier.added_numbers if earlier else 0)
        gain = cost.gain - (earlier.gain if earlier else 0)
        return _Upgrade(node, cost, gain, added * fx.tensors(node)[0].element_size())

    while steps := [s for s in starmap(step, options) if s.gain > 0 and s.added_bytes <= room]:
        best = max(steps, key=lambda each: each.gain / max(each.added_bytes, 1))
        chosen[best.node], room = best.cost, room - best.added_bytes
    return chosen


def _candidates(graph: GraphEditor, node: Node, is_forced: bool) -> list[Cost]:
    """By default, square tiles must beat the others on x86-64 too."""
    costs = [cost for cost in _costs(graph, node) if cost.pays]
    least = max((cost.x86_gain for cost in costs if not cost.is_square), default=0)
    return [cost for cost in costs if is_forced or not cost.is_square or cost.x86_gain >= least]


def _costs(graph: GraphEditor, node: Node) -> list[Cost]:
    """For each tile that the node could take."""
    found = convolution_of(node)
    if not found or len(fx.shape(found.x)) != 4 or fx.shape(found.weight)[2:] != (3, 3):
        return []
    is_plain = found.stride == found.dilation == [1, 1] and found.groups == 1
    if not is_plain or found.transposed or max(found.padding) > 1:
        return []
    if not graph.is_own_constant(found.weight) or (found.bias and graph.value(found.bias) is None):
        return []
    if marks.RESERVED.of(node) or marks.SHARED_FILTER.of(found.weight):
        return []
    _, outputs, height, width = fx.shape(node)
    if fx.is_dynamic(height) or fx.is_dynamic(width):
        return []
    # Float16 has too few digits for the large tile, and needs a measured file for the small one.
    by_dtype = {
        torch.float32: list(product([tiles.SMALL, tiles.LARGE], [False, True])),
        torch.float16: [(tiles.SMALL, False)] * graph.is_lossy,
    }
    inputs = fx.shape(found.weight)[1]
    return [
        Cost(tile, is_square, inputs, outputs, height, width)
        for tile, is_square in by_dtype.get(fx.tensors(node)[0].dtype, [])
    ]


def _only_reader(node: Node) -> Node | None:
    reader = next(iter(node.users)) if len(node.users) == 1 else None
    return None if reader and marks.RESERVED.of(reader) else reader


def _with_batch_norm(
    graph: GraphEditor, node: Node
) -> tuple[Node, torch.Tensor, torch.Tensor | None]:
    """The last node that the weight and the bias stand for, and those."""
    norm, named = _only_reader(node), fx.arguments(node)
    if norm and fx.op(norm) is BATCH_NORM and (result := _only_reader(norm)):
        folded = folded_norm(graph, norm)
        if not isinstance(folded, Refusal) and folded.bias.abs().max() <= _MOST_BIAS:
            return result, folded.weight, folded.bias
    weight = graph.value(named["weight"])
    assert weight is not None
    return node, weight, graph.value(named["bias"])


def _with_clamp(node: Node) -> tuple[Node, tuple[float, float]]:
    reader = _only_reader(node)
    if reader and fx.op(reader) in _CLAMPS:
        return reader, _CLAMPS[fx.op(reader)]
    if reader and fx.op(reader) is aten.hardtanh.default:
        named = fx.arguments(reader)
        return reader, (float(named["min_val"]), float(named["max_val"]))
    return node, (-math.inf, math.inf)


# Cases.


@winograd.cases
@winograd_convolution.cases
def _winograd() -> Iterator[Case]:
    options = {"enable": ["winograd"]}
    for channels, nodes in ((56, {"Conv2d": 6}), (128, {"BatchMatrixMultiply": 6})):
        norm = nn.BatchNorm2d(channels)
        for tensor in (norm.weight, norm.bias, norm.get_buffer("running_mean")):
            nn.init.normal_(tensor)
        block = nn.Sequential(nn.Conv2d(channels, channels, 3, padding=1), norm, nn.ReLU6())
        batches = varying(*((count, channels, 30, 33) for count in (2, 3, 1)))
        yield Case(block, nodes=nodes, options=options, **batches)
        bare = nn.Conv2d(channels, channels, 3, padding=(0, 1), bias=False)
        yield Case(bare, randn(1, channels, 31, 32), nodes=nodes, options=options, traps=False)
