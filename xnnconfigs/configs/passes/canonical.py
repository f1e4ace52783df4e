"""The canonical form: one form for each thing, so that no matcher need know the others."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import randn
from torch.fx import Node
from torch.fx.node import Argument

from xnnconfigs import Case, GraphEditor, fx, match, rewrite
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES, is_elementwise, permutation
from xnnconfigs.analysis.constants import contents
from xnnconfigs.analysis.dtypes import are_alike, before_widening, is_float
from xnnconfigs.analysis.graph import is_result
from xnnconfigs.analysis.strides import strides_matter
from xnnconfigs.compat.names import is_contiguous_or_false
from xnnconfigs.core import marks

aten = torch.ops.aten
_COPIES = (
    *(aten.clone.default, aten.contiguous.default, aten.alias.default, aten.detach.default),
    *(aten._to_copy.default, aten.expand.default, aten.slice.Tensor, aten.repeat.default),
)
_DROPOUTS = (aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
_SPLITS = (aten.chunk.default, aten.split.Tensor, aten.split_with_sizes.default)
_REDUCTIONS = (
    *(aten.mean.dim, aten.sum.dim_IntList, aten.amax.default, aten.amin.default),
    *(aten.var.correction, aten.var.dim, aten.linalg_vector_norm.default),
)
_ALONG_AXES = (
    *(*_REDUCTIONS, aten.max.dim, aten.softmax.int, aten._softmax.default),
    *(aten.slice.Tensor, aten.select.int, aten.unsqueeze.default),
    *(aten.cat.default, aten.stack.default),
)
_WITH_TENSOR = {op.Scalar: op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div)}
_RENAMED = {aten.concat.default: aten.cat.default, aten.concatenate.default: aten.cat.default}


@rewrite(*_ALONG_AXES, *_RENAMED, phase="canonicalize")
def canonical_axes(graph: GraphEditor, node: Node) -> Node | None:
    """Counts the axes of reductions, softmax, slices, joins and unsqueeze from the front.

    x.mean(-1)  ->  x.mean(2)
    """
    dim, gains_axis = fx.arguments(node)["dim"], fx.op(node) is aten.unsqueeze.default
    is_join = "tensors" in fx.arguments(node)
    rank = len(fx.shape(node if gains_axis or is_join else node.all_input_nodes[0]))
    if dim is None or not rank:
        return None
    wanted = dim % rank if isinstance(dim, int) else sorted(axis % rank for axis in dim)
    if wanted == dim and fx.op(node) not in _RENAMED:
        return None
    node.target = _RENAMED.get(fx.op(node), node.target)
    return _with_arguments(node, dim=wanted)


def _with_arguments(node: Node, **changes: Argument) -> Node:
    """Changes the call itself, so that it keeps its name and the sizes that it binds."""
    named = fx.arguments(node) | changes
    count = max(len(node.args), *(list(named).index(name) + 1 for name in changes))
    node.args = tuple(named.values())[:count]
    node.kwargs = {name: node.kwargs[name] for name in list(named)[count:] if name in node.kwargs}
    return node


@rewrite(*_SPLITS, aten.narrow.default, aten.slice.Tensor, phase="canonicalize")
def canonical_slices(graph: GraphEditor, node: Node) -> Node | list[Node] | None:
    """Turns chunk, split and narrow on a fixed axis into slices whose limits lie within it.

    x.chunk(2, -1)  ->  x[:, 0:4], x[:, 4:8]
    """
    x, named = node.all_input_nodes[0], fx.arguments(node)
    dim = named["dim"] % len(fx.shape(x))
    size = fx.shape(x)[dim]
    if fx.is_dynamic(size) or len(node.all_input_nodes) > 1 or not size:
        return None
    if fx.op(node) is aten.slice.Tensor:
        start, end, _ = slice(named["start"], named["end"]).indices(size)
        is_canonical = (start, end) == (named["start"], named["end"])
        return None if is_canonical else _with_arguments(node, start=start, end=end)
    first = named.get("start", 0)
    lengths = (int(part.shape[dim]) for part in fx.tensors(node))
    limits = pairwise(accumulate(lengths, initial=first + size * (first < 0)))
    return [graph.call(aten.slice.Tensor, x, dim, *pair) for pair in limits]


@rewrite(*_COPIES, *_DROPOUTS, *RESHAPES, *PERMUTES, aten.type_as.default, phase="canonicalize")
def no_ops(graph: GraphEditor, node: Node) -> Node | None:
    """Drops the views, clones, detaches and casts that change nothing, alone or in pairs.

        x.view(x.shape).clone()  ->  x

    A copy stays if the program returns it, or if its strides can be seen.
    """
    if fx.op(node) is aten.type_as.default:
        node.target, node.args = aten._to_copy.default, node.args[:1]
        node.kwargs = {"dtype": fx.dtype(node)}
    source = _equal_source(node)
    if not source or is_result(node) or "unbacked_bindings" in node.meta:
        return None
    if fx.op(node) in (aten.clone.default, aten.contiguous.default, aten._to_copy.default):
        is_reshaped = any(fx.op(user) is aten.reshape.default for user in node.users)
        may_reorder = is_reshaped and not is_contiguous_or_false(fx.tensors(source)[0])
        if strides_matter(graph, node) or may_reorder:
            return None
    return source


def _equal_source(node: Node) -> Node | None:
    x = node.all_input_nodes[0]
    if order := permutation(node):
        if earlier := permutation(x):
            order, x = tuple(earlier[dim] for dim in order), x.all_input_nodes[0]
        return x if list(order) == sorted(order) else None
    if fx.op(node) in RESHAPES:
        while fx.shape(x) != fx.shape(node) and fx.op(x) in RESHAPES:
            x = x.all_input_nodes[0]
    elif fx.op(node) is aten._to_copy.default and fx.dtype(x) != fx.dtype(node):
        x = before_widening(x)
    elif fx.op(node) in _DROPOUTS:
        return None if fx.arguments(node)["train"] and fx.arguments(node)["p"] else x
    elif fx.op(node) not in _COPIES:
        return None
    return x if are_alike(x, node) else None


@rewrite(*_WITH_TENSOR, *_WITH_TENSOR.values(), aten.pow.Tensor_Tensor, phase="canonicalize")
def canonical_scalars(graph: GraphEditor, node: Node) -> Node | None:
    """Folds a constant scalar tensor in float arithmetic into a number, as the second operand.

    torch.tensor(0.5) * x  ->  aten.mul.Tensor(x, 0.5)
    """
    op = _WITH_TENSOR.get(fx.op(node), fx.op(node))
    commutes = op in (aten.add.Tensor, aten.mul.Tensor) and not node.kwargs
    if not is_float(node) or len(node.args) != 2:
        return None
    for x, other in (node.args, node.args[::-1])[: 1 + commutes]:
        number = _number(graph, other) if are_alike(x, node) else None
        if number is not None and (op, x, number) != (fx.op(node), *node.args):
            node.target = aten.pow.Tensor_Scalar if op is aten.pow.Tensor_Tensor else op
            node.args = (x, number)
            return node
    return None


def _number(graph: GraphEditor, operand: object) -> float | None:
    if not isinstance(operand, Node):
        return operand if isinstance(operand, int | float) else None
    if not is_float(operand) or set(fx.shape(operand)) - {1} or marks.EXTERNAL_FILE.of(operand):
        return None
    known = contents(graph, operand)
    return None if known is None else known.item()


@rewrite(aten.unsqueeze.default, aten.reshape.default, phase="canonicalize")
def kept_axes(graph: GraphEditor, node: Node) -> Node | None:
    """Lets a reduction keep the axes that the model puts back later.

    rsqrt(x.mean(-1) + eps).unsqueeze(-1)  ->  rsqrt(x.mean(-1, keepdim=True) + eps)
    """
    steps, source = [], node.all_input_nodes[0]
    while is_elementwise(source) and len(source.all_input_nodes) == len(source.users) == 1:
        steps.append(source)
        source = source.all_input_nodes[0]
    named = match.call(source, *_REDUCTIONS)
    if not named or named["keepdim"] or not named["dim"] or len(source.users) > 1:
        return None
    sizes = enumerate(fx.shape(named["self"]))
    if fx.shape(node) != tuple(1 if dim in named["dim"] else size for dim, size in sizes):
        return None
    if any(fx.is_quantization(step) or "memory_format" in step.kwargs for step in steps):
        return None
    result = graph.call(fx.op(source), named.pop("self"), **named | {"keepdim": True})
    for step in reversed(steps):
        operands = (result if isinstance(each, Node) else each for each in step.args)
        result = graph.call(fx.op(step), *operands, **step.kwargs)
    return result


# Cases.


@canonical_axes.cases
@canonical_slices.cases
@no_ops.cases
@canonical_scalars.cases
@kept_axes.cases
def _canonical_form() -> Iterator[Case]:
    def respelled(x: torch.Tensor) -> torch.Tensor:
        first, second = x.clone()[None][0].detach().chunk(2, -1)
        means = (first.mT.mT.narrow(-1, -2, 2).mean(-1) + 1).unsqueeze(-1)
        return torch.tensor(0.5) * means * second[..., -99:].type_as(x)

    yield Case(respelled, randn(3, 8), nodes={"StaticTranspose": 0}, traps=False)
