"""embedding_bag, for which the runtime has no kernel."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.configs.samples import values_only

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)


@rewrite(aten.embedding_bag.default, aten.embedding_bag.padding_idx, phase="expose")
def embedding_bag(graph: GraphEditor, node: Node) -> list[Node] | None:
    """A lookup, which `quantize` applies to, and a sum, mean or maximum over each bag.

    embedding_bag(ids, weight)  ->  embedding(ids, weight).sum(1)
    """
    call, named = graph.call, fx.arguments(node)
    if any(user.args[1] != 0 for user in node.users if user.users):
        return None
    indices, dtype = named["indices"], fx.dtype(named["weight"])
    bags, width = graph.size(named["offsets"], 0), graph.size(named["weight"], 1)
    rows = call(aten.embedding.default, named["weight"], indices)
    if weights := named["per_sample_weights"]:
        rows = call(aten.mul.Tensor, rows, call(aten.unsqueeze.default, weights, 1))
    starts = match.call(named["offsets"], aten.arange.start_step)
    source = indices.all_input_nodes[0] if fx.op(indices) is aten.reshape.default else indices
    is_table = starts and len(fx.shape(source)) == 2 and starts["start"] == 0
    is_table = is_table and starts and starts["step"] == graph.size(source, 1)
    if is_table and named.get("padding_idx") is None and not named["include_last_offset"]:
        table = call(aten.reshape.default, rows, [bags, graph.size(source, 1), width])
        reduce = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)[named["mode"]]
        return [call(reduce, table, [1])]
    members = _members(graph, node)
    counts = call(aten.sum.dim_IntList, graph.cast(members, dtype), [1], True)
    if named["mode"] == _MAX:
        members = call(aten.unsqueeze.default, members, 2)
        spread = call(aten.where.ScalarOther, members, rows, -math.inf)
        is_empty = call(aten.eq.Scalar, counts, 0)
        result = call(aten.masked_fill.Scalar, call(aten.amax.default, spread, [1]), is_empty, 0)
    else:
        result = call(aten.matmul.default, graph.cast(members, dtype), rows)
    if named["mode"] == _MEAN:
        result = call(aten.div.Tensor, result, call(aten.clamp.default, counts, 1))
    return [result]


def _members(graph: GraphEditor, node: Node) -> Node:
    """[bags, indices], True where the index counts in the bag."""
    call, named = graph.call, fx.arguments(node)
    indices, offsets = named["indices"], named["offsets"]
    count = graph.size(indices, 0)
    if not named["include_last_offset"]:
        end = call(aten.full.default, [1], count, dtype=fx.dtype(offsets))
        offsets = call(aten.cat.default, [offsets, end])
    starts = call(aten.unsqueeze.default, offsets, 1)
    reached = call(aten.ge.Tensor, call(aten.arange.default, count), starts)
    own, following = (call(aten.slice.Tensor, reached, 0, *ends) for ends in ((0, -1), (1, None)))
    members = call(aten.ne.Tensor, own, following)
    if (padding := named.get("padding_idx")) is None:
        return members
    is_word = call(aten.ne.Scalar, indices, padding % fx.shape(named["weight"])[0])
    return call(aten.logical_and.default, members, is_word)


# Cases.


@embedding_bag.cases
def _embedding_bag() -> Iterator[Case]:
    table, modes = randn(9, 4), ("sum", "mean", "max")

    def even(ids: torch.Tensor) -> list[torch.Tensor]:
        return [F.embedding_bag(ids, table, mode=mode) for mode in modes]

    def ragged(ids: torch.Tensor, offsets: torch.Tensor) -> list[torch.Tensor]:
        return [F.embedding_bag(ids, table, offsets, mode=m, padding_idx=2) for m in modes]

    ids, longer = torch.randint(9, (2, 3)), torch.randint(9, (2, 7))
    yield values_only(even, ids, more=[longer], dynamic={1: Dim.DYNAMIC(max=9)})
    yield values_only(ragged, (torch.tensor([1, 2, 8, 2, 0]), torch.tensor([0, 3, 3, 4])))
