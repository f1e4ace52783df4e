"""Static int8: the range of each activation, and which ones must stay float."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torchao.quantization.pt2e.observer import HistogramObserver

from xnnconfigs import fx
from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.evaluation import Evaluator
from xnnconfigs.analysis.layers import convolution_of
from xnnconfigs.builder.taps import MOST_TAPS
from xnnconfigs.core.grid import HIGHEST, LOWEST, Grid
from xnnconfigs.quantization import sensitivity
from xnnconfigs.quantization.calibration import calls_of
from xnnconfigs.quantization.placement import Placement, placed
from xnnconfigs.quantization.plan import Layer, Method, Rounding

aten = torch.ops.aten
_BINS = 1024
# Beyond these limits an activation is flat, so its operand needs no levels there.
_FLAT_BEYOND = {
    aten.silu.default: (-9.0, math.inf),
    aten.gelu.default: (-4.0, math.inf),
    aten.hardswish.default: (-3.0, math.inf),
    aten.hardsigmoid.default: (-3.0, 3.0),
}
# What all rounded activations together may cost, as `sensitivity` counts it.
_BUDGET_OF_LOGITS, _BUDGET = 0.16, 0.04
_MOST_SHARE = 0.25  # Of the budget, for one tensor.
_MOST_CHANNEL_NOISE = 0.03  # Of a channel's power, where float ops read it.


def may_be_static(layer: Layer) -> bool:
    """A convolution of one pixel is as fast with its input's own range, and more accurate."""
    found = convolution_of(layer.node)
    if not found or not layer.method.calls or fx.dtype(layer.node) != torch.float32:
        return False
    kernel = fx.shape(found.weight)[2:]
    is_lowered_as_sum = found.groups > 1 and (len(kernel) == 3 or math.prod(kernel) > MOST_TAPS)
    has_fixed_bias = not found.bias or layer.graph.value(found.bias) is not None
    has_pixels = set(fx.shape(layer.node)[-len(kernel) :]) != {1}
    return has_pixels and has_fixed_bias and not is_lowered_as_sum


def plan_static(
    method: Method,
    layers: Sequence[Layer],
    max_loss: float | None,
    progress: Callable[[str], object],
) -> None:
    """Fills the method's `roundings`, and takes `is_static` from the layers that cannot be."""
    candidates = [layer.node for layer in layers]
    found = first = placed(layers[0].graph, candidates, ())
    grids = _grids(method, found, progress) if found.groups else {}
    if grids and (wide := _harmful(method, found, grids, max_loss, progress)):
        found = placed(layers[0].graph, candidates, wide)
        grids = _grids(method, found, progress)
    for layer in layers:
        layer.is_static = layer.node in found.convolutions
        layer.is_widened = layer.node in first.convolutions and not layer.is_static
    for node in found.results:
        method.roundings[node] = Rounding(grids[node])
    for node, readers in found.entries.items():
        for reader in readers:
            rounding = method.roundings.setdefault(reader, Rounding())
            for index, operand in enumerate(reader.all_input_nodes):
                if operand is node:
                    rounding.operands[index] = grids[node]


def _telling_part(node: Node, x: torch.Tensor) -> torch.Tensor:
    limits = [_FLAT_BEYOND.get(fx.op(user), (-math.inf, math.inf)) for user in node.users]
    return x.clamp(min(low for low, _ in limits), max(high for _, high in limits))


def _grids(method: Method, found: Placement, progress: Callable[[str], object]) -> dict[Node, Grid]:
    """Each range is the one with the least squared error, which may clip a few values."""
    observers: dict[str, HistogramObserver] = {}
    for group in found.groups:
        observer = HistogramObserver(
            _BINS, dtype=torch.int8, quant_min=LOWEST, quant_max=HIGHEST, eps=2**-40
        )
        observers |= {node.name: observer for node in group}

    def observe(node: Node, values: Mapping[Node, Any], result: Any) -> Any:
        if node.name in observers:
            told = _telling_part(node, result)
            observers[node.name](told if told.sum().isfinite() else told[told.isfinite()])
        return result

    for _ in calls_of(method, Evaluator(method.float_model, observe), progress):
        pass
    grids: dict[Node, Grid] = {}
    for number, group in enumerate(found.groups, 1):
        progress(f"choosing ranges: tensor {number} of {len(found.groups)}")
        grids |= dict.fromkeys(group, _grid_of(observers[group[0].name]))
    return grids


def _grid_of(observer: HistogramObserver) -> Grid:
    scale, zero_point = observer.calculate_qparams()
    whole = Grid.between(observer.min_val.item(), observer.max_val.item())
    # The histogram cannot tell its last bin from the limit, where a clamp puts many values.
    is_whole = math.isclose(whole.scale, scale.item(), rel_tol=2 / _BINS)
    return whole if is_whole else Grid(scale.item(), int(zero_point))


def _harmful(
    method: Method,
    found: Placement,
    grids: Mapping[Node, Grid],
    max_loss: float | None,
    progress: Callable[[str], object],
) -> set[Node]:
    """The tensors that 8 bits ruin, and as many more as the budget asks for, the worst first."""
    by_name = {node.name: node for node in grids}
    by_channel: dict[Node, torch.Tensor] = {}

    def error_of(copy: Node, values: Mapping[Node, Any], x: torch.Tensor) -> torch.Tensor:
        node, told = by_name[copy.name], _telling_part(copy, x)
        error = (grids[node].rounded(told) - told).nan_to_num(0, 0, 0)
        if node in found.exits and x.dim() > 1:
            powers = torch.stack([error, told]).square().movedim(2, 1).flatten(2).sum(2)
            by_channel[node] = by_channel.get(node, 0) + powers
        return error

    errors = {name: sensitivity.Source(error_of, 1) for name in by_name}
    losses = sensitivity.losses_by_node(method, errors, method.calls, progress)
    sizes = outputs.vocabularies([method.float_model])
    meanings = {each.meaning for each in outputs.measured(method.float_model, sizes)}
    budget = _BUDGET_OF_LOGITS if outputs.Meaning.LOGITS in meanings else _BUDGET
    if max_loss:  # It goes with the user's limit as it does with ours.
        budget = max_loss / 3
    # A head may hold boxes beside scores, whose error is small only next to the boxes.
    wide = {
        node
        for node, (noise, signal) in by_channel.items()
        if (noise > _MOST_CHANNEL_NOISE * signal).float().mean() > 0.1
    }
    left = sum(loss for name, loss in losses.items() if by_name[name] not in wide)
    for name in sorted(losses, key=lambda name: -losses[name]):
        if by_name[name] not in wide and (left > budget or losses[name] > _MOST_SHARE * budget):
            wide.add(by_name[name])
            left -= losses[name]
    return wide | {source for node in wide for source in _rounded_with(node, found)}


def _rounded_with(node: Node, found: Placement) -> list[Node]:
    """A clamp's result is its kernel's, so that must stay float too."""
    if node not in found.results:
        return []
    return [
        n for n in node.all_input_nodes[:1] if n in found.convolutions and n not in found.results
    ]
