"""Chooses the convolutions that get Winograd's form."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn, randn
from torch.fx import Graph, Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.batch_norms import BATCH_NORM, folded_norm
from xnnconfigs.analysis.layers import CONVOLUTIONS, convolution_of
from xnnconfigs.configs.samples import varying
from xnnconfigs.configs.winograd import tiles
from xnnconfigs.configs.winograd.cost import Cost
from xnnconfigs.configs.winograd.lowering import transformed, winograd_convolution
from xnnconfigs.core import marks

aten = torch.ops.aten
_MOST_GROWTH = 0.25
_MOST_BIAS = 64  # A sum starts at its bias, so each term is rounded to the bias's digits.
_CLAMPS = {aten.relu.default: (0.0, math.inf), aten.relu6.default: (0.0, 6.0)}


@rewrite(*CONVOLUTIONS, phase="clean-up", requires=["winograd_convolution"])
def winograd(graph: GraphEditor, node: Node) -> Node | None:
    """A float 3 x 3 convolution of fixed sides takes 6 products for 4 rows, where it took 12.

        clamp(batch_norm(conv(x, w)))  ->  winograd_convolution(x, transformed w, bias, limits)

    It fires where that wins on Arm and does not lose on x86-64. The layers that gain most by byte
    come first, and the file grows by at most a quarter. An inf or NaN spreads to its tile's rows.
    """
    chosen = graph.once("chosen", lambda: _chosen(graph, node.graph))
    found = convolution_of(node)
    if node not in chosen or not found:
        return None
    last, weight, bias = _with_batch_norm(graph, node)
    last, limits = _with_clamp(last)
    filters = transformed(weight, chosen[node].tile)
    if not filters.isfinite().all():
        raise Refusal("not in Winograd's form: a weight is not finite there")
    operands = [None if data is None else graph.constant(data) for data in (filters, bias)]
    result = graph.fuse(winograd_convolution, found.x, *operands, found.padding, *limits)
    graph.replace(last, result)
    return node


def _chosen(graph: GraphEditor, whole: Graph) -> dict[Node, Cost]:
    stored = (graph.value(node) for node in whole.find_nodes(op="placeholder") if node.users)
    room = _MOST_GROWTH * sum(data.nbytes for data in stored if data is not None and data.dim() > 1)
    options = [(node, cost) for node in whole.nodes for cost in _costs(graph, node) if cost.pays]
    chosen: dict[Node, Cost] = {}
    # A larger tile comes later than a smaller one, and replaces it.
    for node, cost in sorted(options, key=lambda pair: -pair[1].arm_gain / pair[1].added_numbers):
        earlier = chosen.get(node)
        added = cost.added_numbers - (earlier.added_numbers if earlier else 0)
        needed = added * fx.tensors(node)[0].element_size()
        if needed <= room and (not earlier or cost.arm_gain > earlier.arm_gain):
            chosen[node], room = cost, room - needed
    return chosen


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
        torch.float32: [tiles.SMALL, tiles.LARGE],
        torch.float16: [tiles.SMALL] * graph.is_lossy,
    }
    inputs = fx.shape(found.weight)[1]
    return [
        Cost(tile, inputs, outputs, height, width)
        for tile in by_dtype.get(fx.tensors(node)[0].dtype, [])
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


class _Beside(nn.Module):
    """A block, and other weights that leave room for it to grow."""

    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.block, self.other = nn.Sequential(*layers), nn.Linear(64, 4096)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.block(x), self.other(x[:, :, 0, 0])


@winograd.cases
@winograd_convolution.cases
def _winograd() -> Iterator[Case]:
    norm = nn.BatchNorm2d(64)
    for tensor in (norm.weight, norm.bias, norm.get_buffer("running_mean")):
        nn.init.normal_(tensor)
    block = _Beside(nn.Conv2d(64, 64, 3, padding=1), norm, nn.ReLU6())
    case = Case(block, randn(2, 64, 30, 33), nodes={"Conv2d": 6}, traps=False)
    yield replace(case, **varying((2, 64, 30, 33), (3, 64, 30, 33), (1, 64, 30, 33)))
    yield replace(case, model=_Beside(nn.Conv2d(64, 64, 3, padding=(0, 1), bias=False)))
