"""Folds one rotation of each residual stream into the weights that read and write it."""

from dataclasses import dataclass, field, replace

import torch
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Evaluator
from xnnconfigs.analysis.layers import linear_of
from xnnconfigs.analysis.streams import Stream, gain_of, is_zero, streams_of
from xnnconfigs.core.widened import plain
from xnnconfigs.quantization.active_techniques import Techniques
from xnnconfigs.quantization.basis import UNCHANGED, Transform, are_equal
from xnnconfigs.quantization.model import Kind, Layer, Method, Weight
from xnnconfigs.quantization.plan import Rotate
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.technique import Activation

_FREE_CONVERSIONS = 2  # At the two ends of a model.
_LAYERS_PER_CONVERSION = 6
_WIDEST_SPREAD = 1e4  # Of a tensor's largest value over its median, or over 1.
_INSPECTED_CALLS = 16


@dataclass
class _Folding:
    """What it takes to rotate one stream."""

    rotation: Transform
    readers: dict[Layer, Transform] = field(default_factory=dict)
    writers: list[Layer] = field(default_factory=list)
    gains: list[Node] = field(default_factory=list)
    entries: list[tuple[Node, Node]] = field(default_factory=list)
    exits: list[tuple[Node, Node]] = field(default_factory=list)

    def pays(self, method: Method) -> bool:
        """Each tensor that enters or leaves is rotated as the model runs, unless it is stored."""
        converted = [x for x, _ in (*self.entries, *self.exits) if method.facts.value(x) is None]
        count = len(set(converted)) - _FREE_CONVERSIONS
        folded = len(self.readers) + len(self.writers)
        return bool(self.readers and self.writers) and count * _LAYERS_PER_CONVERSION <= folded

    def would_spread_huge_values(self, method: Method) -> bool:
        """Whether the samples or a bias bring values such as -1e9 into a stream that has exits.

        The rounding error of such a value would come out in all other channels of its row.
        """
        if not self.exits:
            return False
        linears = filter(None, (linear_of(layer.node) for layer in self.writers))
        added = {*(x for x, _ in self.entries), *(each.bias for each in linears if each.bias)}
        part = method.model.up_to(sorted(added))
        calls = method.calls[:_INSPECTED_CALLS] or method.example
        return any(_has_huge_values(x) for call in calls for x in Evaluator(part).call(call))


def _has_huge_values(x: torch.Tensor) -> bool:
    sizes = plain(x).abs()
    sizes = sizes[sizes != 0]
    if not sizes.numel():
        return False
    # A mask has no ordinary values beside its zeros.
    return not bool(sizes.max() <= _WIDEST_SPREAD * sizes.median().clamp(max=1))


def fold_streams(builder: PlanBuilder, techniques: Techniques) -> None:
    """A weight is folded only if all its layers need the same of it, in whichever method."""
    streams = {m: streams_of(m.model.graph, m.facts) for m in builder.methods}
    residual = {
        id(stream): (method, stream)
        for method, found in streams.items()
        for stream in found.values()
        if stream.norms and len(stream.tensors) > 1
        if builder.nodes.keys().isdisjoint(stream.tensors)  # Else it has a fixed range, or 16 bits.
    }
    layers = {
        layer.node: layer for layer in builder.layers if builder.choices[layer.weight].is_integer
    }
    rotations: dict[int, Transform] = {}
    barred = {layer.weight for layer in layers.values() if layer.weight.is_tied}
    while True:
        usable = {node: layer for node, layer in layers.items() if layer.weight not in barred}
        foldings = []
        for method, stream in residual.values():
            folding = _folding(method, stream, streams[method], usable, UNCHANGED)
            if not folding.pays(method) or folding.would_spread_huge_values(method):
                continue
            if stream.channels not in rotations:
                name = next(iter(folding.readers)).module
                activation = Activation("stream", name, stream.channels)
                rotations[stream.channels] = techniques.transform(activation)
            if rotation := rotations[stream.channels]:
                foldings.append(_folding(method, stream, streams[method], usable, rotation))
        if not (torn := _torn_weights(builder, foldings)):
            break
        barred |= torn
    for folding in foldings:
        _plan(builder, folding)


def _folding(
    method: Method,
    stream: Stream,
    streams: dict[Node, Stream],
    layers: dict[Node, Layer],
    rotation: Transform,
) -> _Folding:
    found, members = _Folding(rotation), set(stream.tensors)
    entered = set()
    for source in stream.sources:
        if _writes(layers.get(source)):
            found.writers.append(layers[source])
        elif not is_zero(method.facts, source):
            entered.add(source)
            readers = (user for user in source.users if (source, user) not in stream.exits)
            found.entries += [(source, user) for user in readers if user in members]
    for x, reader in stream.exits:
        gain = gain_of(method.facts, reader)
        after = _readers_after(reader, streams, layers) if gain and gain[0] is x else []
        if gain and after:
            found.gains.append(reader)
            found.readers |= dict.fromkeys(after, replace(rotation, divisors=gain[1]))
        elif _reads(layers.get(reader), x):
            found.readers[layers[reader]] = rotation
        else:
            if x not in entered:
                found.exits.append((x, reader))
            continue
        if x in entered:
            found.entries.append((x, reader))
    return found


def _readers_after(
    gain: Node, streams: dict[Node, Stream], layers: dict[Node, Layer]
) -> list[Layer]:
    """The linears that a gain's result goes to. Empty if anything else needs it."""
    after = streams[gain]
    own_norms = int(fx.op(gain) is torch.ops.aten.rms_norm.default)
    if after.sources != [gain] or after.norms > own_norms:
        return []
    if not all(_reads(layers.get(reader), x) for x, reader in after.exits):
        return []
    return [layers[reader] for _, reader in after.exits]


def _reads(layer: Layer | None, x: Node) -> bool:
    return bool(layer and layer.kind is Kind.LINEAR and layer.x is x and layer.reads_only_as_input)


def _writes(layer: Layer | None) -> bool:
    """Its bias is rotated too, so that must be a constant by channel."""
    if layer is None or layer.kind is Kind.CONVOLUTION:
        return False
    linear = linear_of(layer.node)
    bias = linear.bias if linear else None
    is_stored = layer.method.facts.value(bias) is not None
    return bias is None or (is_stored and fx.shape(bias)[-1:] == fx.shape(layer.node)[-1:])


def _wishes(foldings: list[_Folding]) -> tuple[dict[Layer, Transform], dict[Layer, Transform]]:
    """The bases of the weights' inputs, and of their outputs. An embedding's columns are inputs."""
    before: dict[Layer, Transform] = {}
    after: dict[Layer, Transform] = {}
    for folding in foldings:
        before |= folding.readers
        for layer in folding.writers:
            (before if layer.kind is Kind.EMBEDDING else after)[layer] = folding.rotation
    return before, after


def _torn_weights(builder: PlanBuilder, foldings: list[_Folding]) -> set[Weight]:
    """Those whose layers want different bases, or another than an earlier method has stored."""
    torn = set()
    for side, wishes in zip(("before", "after"), _wishes(foldings), strict=True):
        for layer, wish in wishes.items():
            settled = builder.earlier.choices.get(layer.weight)
            others = [getattr(settled, side)] if settled else map(wishes.get, layer.weight.layers)
            if not all(other is not None and are_equal(other, wish) for other in others):
                torn.add(layer.weight)
    return torn


def _plan(builder: PlanBuilder, folding: _Folding) -> None:
    before, after = _wishes([folding])
    for layer, transform in before.items():
        builder.choose(layer.weight, before=transform)
    for layer, transform in after.items():
        builder.choose(layer.weight, after=transform)
    for layer in folding.readers:
        builder.plan_node(layer.node, gets_new_basis=True)
    for layer in folding.writers:
        builder.plan_node(layer.node, gives_new_basis=True)
    for gain in folding.gains:
        builder.plan_node(gain, drops_gain=True)
    for x, reader in folding.entries:
        builder.convert(x, reader, Rotate(folding.rotation))
    for x, reader in folding.exits:
        builder.convert(x, reader, Rotate(folding.rotation, is_undone=True))
