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
from xnnconfigs.core.dtypes import HALVES
from xnnconfigs.core.sizes import LARGEST

aten = torch.ops.aten
_SUM, _MEAN, _MAX = range(3)


@rewrite(aten.embedding_bag.default, aten.embedding_bag.padding_idx, phase="expose")
def embedding_bag(graph: GraphEditor, node: Node) -> list[Node] | None:
    """Splits embedding_bag into a lookup, which can be quantized, and a sum, mean or maximum.

    embedding_bag(ids, weight)  ->  embedding(ids, weight).sum(1)
    """
    call, named = graph.call, fx.arguments(node)
    if any(user.args[1] != 0 for user in node.users if user.users):
        return None
    indices = named["indices"]
    bags, width = graph.size(named["offsets"], 0), graph.size(named["weight"], 1)
    rows = call(aten.embedding.default, named["weight"], indices)
    dtype = fx.dtype(rows)
    rows = graph.cast(rows, torch.float32 if dtype in HALVES else dtype)  # Sums lose digits there.
    if weights := named["per_sample_weights"]:
        rows = call(aten.mul.Tensor, rows, call(aten.unsqueeze.default, weights, 1))
    starts = match.call(named["offsets"], aten.arange.start_step)
    source = indices.all_input_nodes[0] if fx.op(indices) is aten.reshape.default else indices
    is_table = starts and len(fx.shape(source)) == 2 and starts["start"] == 0
    is_table = is_table and starts and starts["step"] == graph.size(source, 1)
    if is_table and named.get("padding_idx") is None and not named["include_last_offset"]:
        table = call(aten.reshape.default, rows, [bags, graph.size(source, 1), width])
        reduce = (aten.sum.dim_IntList, aten.mean.dim, aten.amax.default)[named["mode"]]
        return [graph.cast(call(reduce, table, [1]), dtype)]
    return [graph.cast(_ragged(graph, node, rows), dtype)]


def _ragged(graph: GraphEditor, node: Node, rows: Node) -> Node:
    """A spare row and a spare bag come last, so that no kernel gets an empty tensor."""
    call, named = graph.call, fx.arguments(node)
    mode, weight, offsets = (
        named["mode"],
        named["weight"],
        graph.cast(named["offsets"], torch.int64),
    )
    count = graph.size(named["indices"], 0)
    if not named["include_last_offset"]:
        end = call(aten.full.default, [1], count, dtype=torch.int64)
        offsets = call(aten.cat.default, [offsets, end])
    rows = call(aten.constant_pad_nd.default, rows, [0, 0, 0, 1])
    ids = call(aten.constant_pad_nd.default, graph.cast(named["indices"], torch.int64), [0, 1])
    started = _added_up(graph, call(aten.ones_like.default, offsets), offsets, ids)
    bag_of = call(aten.sub.Tensor, call(aten.cumsum.default, started, 0), 1)
    is_word = call(aten.ones_like.default, ids, dtype=torch.bool)
    if (padding := named.get("padding_idx")) is not None:
        is_word = call(aten.ne.Scalar, ids, padding % fx.shape(weight)[0])
        is_padding = call(aten.unsqueeze.default, call(aten.logical_not.default, is_word), 1)
        rows = call(aten.masked_fill.Scalar, rows, is_padding, -math.inf if mode == _MAX else 0)
    words = call(aten.unsqueeze.default, graph.cast(is_word, fx.dtype(rows)), 1)
    counts = _added_up(graph, words, bag_of, offsets)
    if mode == _MAX:
        lasts = call(
            aten.clamp.default,
            call(aten.sub.Tensor, call(aten.roll.default, offsets, [-1], [0]), 1),
            0,
        )
        largest = _running_maximum(graph, rows, call(aten.index_select.default, offsets, 0, bag_of))
        result = call(aten.index_select.default, largest, 0, lasts)
        result = call(aten.masked_fill.Scalar, result, call(aten.eq.Scalar, counts, 0), 0)
    else:
        result = _added_up(graph, rows, bag_of, offsets)
    if mode == _MEAN:
        result = call(aten.div.Tensor, result, call(aten.clamp.default, counts, 1))
    return call(aten.slice.Tensor, result, 0, 0, -1)


def _added_up(graph: GraphEditor, rows: Node, targets: Node, like: Node) -> Node:
    """As many rows as `like` has. A 0/1 matrix would spread one row's NaN to all of them."""
    sizes = [graph.size(like, 0), *fx.shape(rows)[1:]]
    zeros = graph.call(aten.zeros.default, sizes, dtype=fx.dtype(rows))
    return graph.call(aten.index_put.default, zeros, [targets], rows, True)


def _running_maximum(graph: GraphEditor, rows: Node, firsts: Node) -> Node:
    """Over each row and those of its bag before it. The reach doubles in each round."""
    call, size = graph.call, fx.shape(rows)[0]
    most = fx.size_range(rows, size)[1] or LARGEST
    numbers = call(aten.cumsum.default, call(aten.ones_like.default, firsts), 0)  # From 1.
    for round_number in range((most - 1).bit_length()):
        back = call(aten.sub.Tensor, numbers, 1 + 2**round_number)
        earlier = call(aten.index_select.default, rows, 0, call(aten.maximum.default, back, firsts))
        rows = call(aten.maximum.default, rows, earlier)
    return rows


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
    long_bag = torch.randint(2, (400,)), torch.tensor([0, 390])
    yield values_only(lambda ids, at: F.embedding_bag(ids, table.bfloat16(), at), long_bag)
