"""Which float32 layers, and which ops between them, compute in float16."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.axes import PERMUTES, RESHAPES
from xnnconfigs.analysis.graph import operands_of
from xnnconfigs.core import marks
from xnnconfigs.core.progress import Progress
from xnnconfigs.quantization.active_techniques import Techniques
from xnnconfigs.quantization.calibration.evaluation import QuickEvaluator, each_call
from xnnconfigs.quantization.layers import row_blocks
from xnnconfigs.quantization.mixed_precision import sensitivity
from xnnconfigs.quantization.mixed_precision.sensitivity import Effect, NoiseSource
from xnnconfigs.quantization.model import Kind, Layer, Method
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.technique import Activation
from xnnconfigs.quantization.weights import signal_processing

aten = torch.ops.aten
_ARITHMETIC = (
    *(aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.leaky_relu.default),
    *(aten.hardtanh.default, aten.clamp.default),
)
_BETWEEN = (
    *(*_ARITHMETIC, *RESHAPES, *PERMUTES, aten.clone.default, aten.slice.Tensor, aten.cat.default),
    *(aten.relu.default, aten.relu6.default, aten.hardswish.default, aten.hardsigmoid.default),
    *(aten.silu.default, aten.sigmoid.default, aten.gelu.default, aten.tanh.default),
    *(aten.constant_pad_nd.default, aten.pad.default),
    *(aten.max_pool2d.default, aten.avg_pool2d.default),
    *(aten.upsample_nearest2d.vec, aten.upsample_bilinear2d.vec),
)
_POOLS = (aten.adaptive_avg_pool2d.default, aten.mean.dim)
_BUDGET = 0.004  # As `sensitivity` counts it.
_SUM_NOISE = 4  # A long sum in float16 is off by this many roundings of its result.
_LEAST_NUMBER, _LARGEST_NUMBER = 1e-4, 1e4


def plan_half(
    builder: PlanBuilder, max_loss: float | None, techniques: Techniques, progress: Progress
) -> None:
    for method in builder.methods:
        layers = [
            layer.node
            for layer in builder.layers_of(method)
            if not builder.choices[layer.weight].is_integer and _may_be_half(layer)
        ]
        members = _members(builder, method, layers, set())
        if members:
            kept_float = _unfit(method, members, techniques, progress)
            kept_float |= _harmful(method, members - kept_float, layers, max_loss, progress)
            for node in _members(builder, method, layers, kept_float):
                builder.plan_node(node, is_half=True)


def _may_be_half(layer: Layer) -> bool:
    if layer.kind is Kind.EMBEDDING or fx.dtype(layer.node) != torch.float32:
        return False
    if layer.weight.is_tied or signal_processing.kind_of(layer.weight.matrix):
        return False
    return all(block.half().isfinite().all() for block in row_blocks(layer.weight.matrix))


def _floats(node: Node) -> list[Node]:
    return [x for x in operands_of(node) if fx.dtype(x) and fx.tensors(x)[0].is_floating_point()]


def _members(
    builder: PlanBuilder, method: Method, layers: list[Node], kept_float: set[Node]
) -> set[Node]:
    """The layers, and each op that lies on a way from one to another. Others would add casts."""
    able = [
        node
        for node in method.model.graph.nodes
        if node in layers or _may_lie_between(node)
        if node not in kept_float
        and kept_float.isdisjoint(_floats(node))
        and not marks.RESERVED.of(node)
        if node not in builder.nodes
    ]
    after = set(layers).intersection(able)
    before = set(after)
    for node in able:
        computed = [x for x in _floats(node) if method.facts.value(x) is None]
        if computed and after.issuperset(computed):
            after.add(node)
    for node in reversed(able):
        if before.intersection(node.users):
            before.add(node)
    return after & before


def _may_lie_between(node: Node) -> bool:
    is_pool = fx.op(node) in _POOLS and len(fx.shape(node.all_input_nodes[0])) == 4
    if (fx.op(node) not in _BETWEEN and not is_pool) or fx.dtype(node) != torch.float32:
        return False
    if fx.op(node) in _ARITHMETIC and not all(map(fx.dtype, node.all_input_nodes)):
        return False  # A size may be any number.
    # Other ops take integers as axes and sizes.
    kinds = int | float if fx.op(node) in _ARITHMETIC else float
    numbers = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, kinds)]
    is_moderate = all(x == 0 or _LEAST_NUMBER < abs(x) < _LARGEST_NUMBER for x in numbers)
    dtypes = {fx.dtype(x) for x in node.all_input_nodes} - {None}
    return is_moderate and dtypes <= {torch.float32, torch.bool}


def _unfit(
    method: Method, members: set[Node], techniques: Techniques, progress: Progress
) -> set[Node]:
    """Without samples, the example serves."""
    tensors = sorted(members.union(*map(_floats, members)))
    is_example = not method.calls
    watched = {
        node: Activation("half", fx.module_of(node) or node.name, is_example=is_example)
        for node in tensors
    }

    def observe(node: Node, values: Mapping[Node, Any], result: Any) -> Any:
        if node in watched:
            techniques.observe(watched[node], result)
        return result

    for node in tensors:
        if (data := method.facts.value(node)) is not None:
            observe(node, {}, data.float())
    evaluator = QuickEvaluator(method.model, observe, watched)
    for _ in each_call(method.calls or method.example, evaluator, progress):
        pass
    return {node for node, activation in watched.items() if not techniques.fits_half(activation)}


def _harmful(
    method: Method,
    members: set[Node],
    layers: list[Node],
    max_loss: float | None,
    progress: Progress,
) -> set[Node]:
    """As few as the budget asks for, the worst first."""

    def effect(node: Node, values: Mapping[Node, Any], x: torch.Tensor) -> Effect:
        error = (x.half().float() - x) * (_SUM_NOISE if node in layers else 1)
        return sensitivity.effect_of(error, is_by_row=False)

    tensors = members.union(*map(_floats, members))
    computed = sorted(node for node in tensors if method.facts.value(node) is None)
    sources = [NoiseSource(node, node, partial(effect, node)) for node in computed]
    sizes = outputs.vocabularies([method.model])
    calls = method.calls[:8] or method.example
    losses = sensitivity.losses(method, sources, calls, sizes, progress)
    left, kept_float = sum(losses.values()), set()
    for node in sorted(losses, key=lambda node: -losses[node]):
        if left > (max_loss / 2 if max_loss else _BUDGET):
            kept_float.add(node)
            left -= losses[node]
    return kept_float
