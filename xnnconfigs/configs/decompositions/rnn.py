"""LSTM, GRU and plain RNN cells and layers, as linears and elementwise ops.

ExecuTorch would decompose them later, when it is too late to quantize their weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.compat.names import OpOverload
from xnnconfigs.core.errors import LoweringError

aten = torch.ops.aten
_MOST_UNROLLED = 32  # Of all layers and directions together. Each takes 0.15 s to lower.
Call = Callable[..., Node]
Cell = Callable[[Call, Node, Node, Sequence[Node]], list[Node]]
"""Gets the input's and the hidden state's share of the gates, and the state. Gives the next."""


def _gates(call: Call, x: Node, count: int) -> list[Node]:
    # In a loop's body, `call` works on tensors.
    width = (x.shape if isinstance(x, Tensor) else fx.shape(x))[-1] // count
    return [call(aten.slice.Tensor, x, -1, at * width, (at + 1) * width) for at in range(count)]


def _lstm(call: Call, x: Node, h: Node, state: Sequence[Node]) -> list[Node]:
    enter, forget, new, leave = _gates(call, call(aten.add.Tensor, x, h), 4)
    kept = call(aten.mul.Tensor, call(aten.sigmoid.default, forget), state[1])
    added = call(aten.mul.Tensor, call(aten.sigmoid.default, enter), call(aten.tanh.default, new))
    cell = call(aten.add.Tensor, kept, added)
    shown = call(aten.mul.Tensor, call(aten.sigmoid.default, leave), call(aten.tanh.default, cell))
    return [shown, cell]


def _gru(call: Call, x: Node, h: Node, state: Sequence[Node]) -> list[Node]:
    (*from_x, new_x), (*from_h, new_h) = _gates(call, x, 3), _gates(call, h, 3)
    pairs = zip(from_x, from_h, strict=True)
    reset, keep = (call(aten.sigmoid.default, call(aten.add.Tensor, *pair)) for pair in pairs)
    new = call(aten.tanh.default, call(aten.add.Tensor, new_x, call(aten.mul.Tensor, reset, new_h)))
    kept = call(aten.mul.Tensor, keep, call(aten.sub.Tensor, state[0], new))
    return [call(aten.add.Tensor, new, kept)]


def _plain(activation: object, call: Call, x: Node, h: Node, state: Sequence[Node]) -> list[Node]:
    return [call(activation, call(aten.add.Tensor, x, h))]


_TANH, _RELU = partial(_plain, aten.tanh.default), partial(_plain, aten.relu.default)
_CELLS: dict[object, Cell] = {
    aten.lstm_cell.default: _lstm,
    aten.gru_cell.default: _gru,
    aten.rnn_tanh_cell.default: _TANH,
    aten.rnn_relu_cell.default: _RELU,
}
_LAYERS: dict[OpOverload, Cell] = {
    aten.lstm.input: _lstm,
    aten.gru.input: _gru,
    aten.rnn_tanh.input: _TANH,
    aten.rnn_relu.input: _RELU,
}


@dataclass(frozen=True)
class Direction:
    """One layer's weights for one direction, in PyTorch's order."""

    cell: Cell
    w_ih: Node
    w_hh: Node
    b_ih: Node | None = None
    b_hh: Node | None = None
    w_hr: Node | None = None  # It projects an LSTM's hidden state.

    def step(self, call: Call, x: Node, state: Sequence[Node]) -> list[Node]:
        """`x` has been through its linear."""
        hidden = call(aten.linear.default, state[0], self.w_hh, self.b_hh)
        h, *rest = self.cell(call, x, hidden, state)
        return [call(aten.linear.default, h, self.w_hr) if self.w_hr is not None else h, *rest]


_FUNCTIONS = {op.overloadpacket.__name__: op for op in _LAYERS}


@torch.library.custom_op("xnnconfigs::recurrent", mutates_args=())
def recurrent(
    kind: str,
    input: Tensor,
    hx: Sequence[Tensor],
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    """torch.lstm and its like. Tracing those would fix the length, and tracing this does not."""
    state = list(hx) if kind == "lstm" else hx[0]
    settings = has_biases, num_layers, 0.0, False, bidirectional, batch_first
    return [x.contiguous() for x in _FUNCTIONS[kind](input, state, list(params), *settings)]


@recurrent.register_fake
def _like_recurrent(kind: str, x: Tensor, hx: Sequence[Tensor], *settings: object) -> list[Tensor]:
    width = hx[0].shape[-1] * (2 if settings[-2] else 1)
    return [x.new_empty((*x.shape[:-1], width)), *(state.new_empty(state.shape) for state in hx)]


_RECURRENT = torch.ops.xnnconfigs.recurrent.default


@rewrite(*_CELLS, *_LAYERS, _RECURRENT, phase="expose")
def recurrent_layers(graph: GraphEditor, node: Node) -> list[Node] | None:
    """Lowers nn.LSTM, nn.GRU, nn.RNN and their cells, with one input matmul for all steps.

        lstm(x, h)  ->  y = linear(x, w_ih), and then for each step: cell(y[t] + linear(h, w_hh))

    Up to 32 steps, counted over all layers and directions, are unrolled. More steps, or a dynamic
    number of them, become a loop.
    """
    named = fx.arguments(node)
    x, state = named["input"], named["hx"] if isinstance(named["hx"], list) else [named["hx"]]
    if not is_float(x):
        return None
    if fx.op(node) not in _CELLS:
        return _layers(graph, node, x, state)
    weights = Direction(_CELLS[fx.op(node)], *(named[n] for n in ("w_ih", "w_hh", "b_ih", "b_hh")))
    x = graph.call(aten.linear.default, x, weights.w_ih, weights.b_ih)
    return weights.step(graph.call, x, state)


def _layers(graph: GraphEditor, node: Node, x: Node, first: list[Node]) -> list[Node]:
    call, named = graph.call, fx.arguments(node)
    if named.get("train") and named["dropout"]:
        raise Refusal("it has dropout", advice="Call eval() before exporting.")
    cell = _LAYERS[_FUNCTIONS.get(named.get("kind", ""), fx.op(node))]
    sides, finals = 1 + named["bidirectional"], []
    count = len(named["params"]) // (named["num_layers"] * sides)
    x = call(aten.transpose.int, x, 0, 1) if named["batch_first"] else x
    for layer in range(named["num_layers"]):
        results = []
        for number in range(layer * sides, (layer + 1) * sides):
            w_ih, w_hh, *rest = named["params"][number * count : (number + 1) * count]
            biases = [] if named["has_biases"] else [None, None]
            weights = Direction(cell, w_ih, w_hh, *biases, *rest)
            inputs = call(aten.linear.default, x, w_ih, weights.b_ih)
            state = [call(aten.select.int, part, 0, number) for part in first]
            length = fx.shape(inputs)[0]
            is_short = (
                not fx.is_dynamic(length) and length * named["num_layers"] * sides <= _MOST_UNROLLED
            )
            has_no_bound = fx.size_range(inputs, fx.shape(inputs)[1])[1] is None
            run = _unrolled if is_short or (has_no_bound and not fx.is_dynamic(length)) else _looped
            hidden, state = run(graph, weights, inputs, state, number % sides == 1)
            results.append(hidden)
            finals.append(state)
        x = call(aten.cat.default, results, -1) if sides > 1 else results[0]
    x = call(aten.transpose.int, x, 0, 1) if named["batch_first"] else x
    return [x, *(call(aten.stack.default, list(parts)) for parts in zip(*finals, strict=True))]


def _unrolled(
    graph: GraphEditor, weights: Direction, inputs: Node, state: list[Node], is_backward: bool
) -> tuple[Node, list[Node]]:
    """Each step's hidden state, and the last state."""
    hidden = {}
    for at in sorted(range(fx.shape(inputs)[0]), reverse=is_backward):
        state = weights.step(graph.call, graph.call(aten.select.int, inputs, 0, at), state)
        hidden[at] = state[0]
    return graph.call(aten.stack.default, [hidden[at] for at in sorted(hidden)]), state


def _looped(
    graph: GraphEditor, weights: Direction, inputs: Node, state: list[Node], is_backward: bool
) -> tuple[Node, list[Node]]:
    """As `_unrolled`. A loop's state must have a fixed shape, so a batch is padded to its bound."""
    call, batch = graph.call, fx.shape(inputs)[1]
    held = {name: getattr(weights, name) for name in ("w_hh", "b_hh", "w_hr")}
    held = {name: _at_run_time(graph, node) for name, node in held.items() if node}

    def step(*tensors: Any) -> list[Any]:
        own = replace(weights, **dict(zip(held, tensors[len(state) + 1 :], strict=True)))
        after = own.step(lambda op, *args: op(*args), tensors[len(state)], tensors[: len(state)])
        return [*after, aten.clone.default(after[0])]

    def in_order(x: Node) -> Node:
        return call(aten.flip.default, x, [0]) if is_backward else x

    if not fx.is_dynamic(batch):
        *last, hidden = graph.scan(step, state, [in_order(inputs)], list(held.values()))
        return in_order(hidden), last
    most, count = fx.size_range(inputs, batch)[1], graph.size(inputs, 1)
    if most is None:
        raise LoweringError("Cannot plan a recurrent layer: give its batch axis a maximum.")
    spare = call(aten.scalar_tensor.default, count, dtype=torch.int64)  # The batch may be empty.
    rows = call(aten.minimum.default, call(aten.arange.default, most), spare)
    padded = [
        call(
            aten.index_select.default, call(aten.constant_pad_nd.default, x, [0, 0, 0, 1]), -2, rows
        )
        for x in (*state, in_order(inputs))
    ]
    results = graph.scan(step, padded[:-1], padded[-1:], list(held.values()))
    given = call(aten.arange.default, count)
    *last, hidden = (call(aten.index_select.default, x, -2, given) for x in results)
    return in_order(hidden), last


def _at_run_time(graph: GraphEditor, weight: Node) -> Node:
    """ExecuTorch's own loop takes only float weights. As a lookup, one is stored quantized."""
    if graph.lowers_loops or len(fx.shape(weight)) < 2:
        return weight
    if not graph.requested_quantization(next(iter(weight.users))):
        return weight
    count = fx.shape(weight)[0]
    # No rewrite folds what is computed from `empty`.
    unknown = graph.call(aten.empty.memory_format, [count], dtype=torch.int64)
    zeros = graph.call(aten.mul.Tensor, unknown, 0)
    rows = graph.call(aten.add.Tensor, zeros, graph.call(aten.arange.default, count))
    return graph.call(aten.embedding.default, weight, rows)


# Cases.


@recurrent_layers.cases
def _recurrent_layers() -> Iterator[Case]:
    x = randn(2, 3, 4)
    for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):
        yield Case(kind(4, 5), x[0], traps=False)
    yield Case(nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), x, traps=False)
    yield Case(nn.GRU(4, 5, bias=False, bidirectional=True), x, traps=False)
    yield Case(nn.RNN(4, 5, 2, "relu"), x, traps=False)
    looped = nn.LSTM(4, 5, 2, bidirectional=True, proj_size=3)
    yield Case(looped, randn(70, 2, 4), delegates=None, nodes={"Tanh": 8}, traps=False)
