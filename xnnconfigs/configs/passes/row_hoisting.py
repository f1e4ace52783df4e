"""Work on rows that nothing reads."""

from collections.abc import Callable, Iterator

import torch
from torch import nn, randn
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Case, GraphEditor, fx, rewrite
from xnnconfigs.analysis.axes import has_axis, is_elementwise
from xnnconfigs.configs.quantized.linears import ANY_LINEAR
from xnnconfigs.configs.quantized.rotated import rotated_channels
from xnnconfigs.configs.samples import Net, varying

aten = torch.ops.aten
_WEIGHTED = (*ANY_LINEAR, rotated_channels.op)
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


@rewrite(aten.select.int, aten.slice.Tensor, aten.index_select.default, phase="clean-up")
def early_row(graph: GraphEditor, node: Node) -> Node | None:
    """Picks a token early if only that token is read, as for the next word or for a class.

        linear(norm(x))[:, -1]  ->  linear(norm(x[:, -1]))

    The linears and norms after the last attention then run on that row alone, or on the few rows
    that `index_select` takes.
    """
    x, dim, *index = fx.arguments(node).values()
    if not fx.shape(x):
        return None
    axis = dim % len(fx.shape(x)) - len(fx.shape(x))
    if not _picks_few_rows(node, axis) or fx.shape(x)[axis] == 1:
        return None
    steps = _read_only_by(node, axis)
    if not any(fx.op(step) in ANY_LINEAR for step in steps):
        return None
    moved: dict[Node, Node] = {}

    def picked(operand: Node) -> Node:
        if operand in moved or not fx.dtype(operand) or len(fx.shape(operand)) < -axis:
            return moved.get(operand, operand)
        if fx.shape(operand)[axis] != 1:
            return graph.call(fx.op(node), operand, axis, *index)
        drops_axis = fx.op(node) is aten.select.int
        return graph.call(aten.squeeze.dim, operand, axis) if drops_axis else operand

    for step in steps:
        first, *rest = step.args
        others = rest if fx.op(step) in _WEIGHTED else map_arg(rest, picked)
        moved[step] = graph.call(fx.op(step), map_arg(first, picked), *others, **step.kwargs)
        moved[step].meta |= {key: value for key, value in step.meta.items() if "stack" in key}
    return moved[x]


def _picks_few_rows(pick: Node, axis: int) -> bool:
    if fx.op(pick) is not aten.index_select.default:
        one_row = fx.op(pick) is aten.select.int or fx.shape(pick)[axis] == 1
        return one_row and len(pick.all_input_nodes) == 1
    x = pick.all_input_nodes[0]
    (least, most), (_, total) = (fx.size_range(n, fx.shape(n)[axis]) for n in (pick, x))
    return bool(least and most and total and 2 * most <= total and not fx.data_sizes(pick))


def _read_only_by(pick: Node, axis: int) -> list[Node]:
    """The calls that work row by row and lead to `pick` alone, in the order in which they run."""
    found, size = {pick: None}, fx.shape(pick.all_input_nodes[0])[axis]
    waiting = pick.all_input_nodes[:1]
    for node in waiting:
        is_weight = any(fx.op(user) in _WEIGHTED and node in user.args[1:] for user in node.users)
        if node in found or is_weight or not node.users.keys() <= found.keys():
            continue
        if _works_by_row(node, axis, size):
            found[node] = None
            waiting += node.all_input_nodes[: 1 if fx.op(node) in _WEIGHTED else None]
    return list(found)[:0:-1]


def _works_by_row(node: Node, axis: int, size: object) -> bool:
    if not has_axis(node, axis) or fx.shape(node)[axis] != size:
        return False
    operands = [n for n in node.all_input_nodes if fx.dtype(n)]
    # A quantized kernel needs its dequantize next to it.
    if fx.data_sizes(node) or any(map(fx.is_quantization, operands)) or _has_settings(node):
        return False
    if fx.op(node) in ANY_LINEAR:
        named = fx.arguments(node)
        plain_bias = not named["bias"] or len(fx.shape(named["bias"])) == 1
        return axis < -1 and plain_bias and len(fx.shape(named["weight"])) == 2
    if fx.op(node) is rotated_channels.op:
        return axis < -1
    if fx.op(node) in _NORMS:
        return axis < -len(fx.arguments(node)["normalized_shape"])
    # A pick of integers would cut the delegate.
    return is_elementwise(node) and all(
        fx.tensors(n)[0].is_floating_point() and fx.shape(n)[axis] in (1, size)
        for n in operands
        if len(fx.shape(n)) >= -axis
    )


def _has_settings(node: Node) -> bool:
    """Whether a keyword holds a tensor, or a layout that depends on the rank."""
    layouts = (torch.channels_last, torch.channels_last_3d)
    return any(isinstance(value, Node) or value in layouts for value in node.kwargs.values())


# Cases.


def _tail(pick: Callable[[torch.Tensor], torch.Tensor]) -> Net:
    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
    gain = randn(1, 1, 8)
    return Net(lambda m, x: pick((h := x.softmax(1)) + m.mlp(h) * m.gain), mlp=mlp, gain=gain)


@early_row.cases
def _early_row() -> Iterator[Case]:
    lengths = varying((2, 3, 8), (2, 9, 8), (2, 2, 8))
    yield Case(_tail(lambda x: x[:, 0]), randn(2, 3, 8))
    twice = torch.tensor([4, 1, 4])
    yield Case(_tail(lambda x: x.index_select(1, twice)), randn(2, 7, 8), traps=False)
    yield Case(_tail(lambda x: x[:, 1:2]), traps=False, **lengths)
    yield Case(_tail(lambda x: x[:, -1]), may_stay=["select"], delegates=2, traps=False, **lengths)
