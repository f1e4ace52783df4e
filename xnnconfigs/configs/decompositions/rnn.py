"""LSTM, GRU and plain RNN cells and layers, as linears and elementwise ops.

ExecuTorch would decompose them later, when it is too late to quantize their weights.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn, randn
from torch.fx import Node

from xnnconfigs import Case, GraphEditor, Refusal, fx, rewrite
from xnnconfigs.analysis.dtypes import is_float
from xnnconfigs.configs.editing import replace_results
from xnnconfigs.core.phases import Phase

aten = torch.ops.aten
Call = Callable[..., Node]
Cell = Callable[[Call, Node, Node, Sequence[Node]], list[Node]]
"""Gets the input's and the hidden state's share of the gates, and the state. Gives the next."""


def _gates(call: Call, x: Node, count: int) -> list[Node]:
    width = fx.shape(x)[-1] // count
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
_LAYERS: dict[object, Cell] = {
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
        h, *rest = self.cell(
            call, x, call(aten.linear.default, state[0], self.w_hh, self.b_hh), state
        )
        return [call(aten.linear.default, h, self.w_hr) if self.w_hr else h, *rest]


@rewrite(*_CELLS, *_LAYERS, phase=Phase.EXPOSE)
def recurrent_layers(graph: GraphEditor, node: Node) -> Node | None:
    """nn.LSTM, nn.GRU, nn.RNN and their cells. The input's matmul is done once for all steps."""
    named = fx.arguments(node)
    x, state = named["input"], named["hx"] if isinstance(named["hx"], list) else [named["hx"]]
    if not is_float(x):
        return None
    if fx.op(node) in _LAYERS:
        return replace_results(graph, node, _layers(graph, node, x, state))
    weights = Direction(_CELLS[fx.op(node)], *(named[n] for n in ("w_ih", "w_hh", "b_ih", "b_hh")))
    x = graph.call(aten.linear.default, x, weights.w_ih, weights.b_ih)
    return replace_results(graph, node, weights.step(graph.call, x, state))


def _layers(graph: GraphEditor, node: Node, x: Node, first: list[Node]) -> list[Node]:
    call, named = graph.call, fx.arguments(node)
    if named["train"] and named["dropout"]:
        raise Refusal("it has dropout", advice="Call eval() before exporting.")
    sides, finals = 1 + named["bidirectional"], []
    count = len(named["params"]) // (named["num_layers"] * sides)
    x = call(aten.transpose.int, x, 0, 1) if named["batch_first"] else x
    for layer in range(named["num_layers"]):
        results = []
        for number in range(layer * sides, (layer + 1) * sides):
            w_ih, w_hh, *rest = named["params"][number * count : (number + 1) * count]
            biases = [] if named["has_biases"] else [None, None]
            weights = Direction(_LAYERS[fx.op(node)], w_ih, w_hh, *biases, *rest)
            inputs = call(aten.linear.default, x, w_ih, weights.b_ih)
            state = [call(aten.select.int, part, 0, number) for part in first]
            hidden, state = _unrolled(graph, weights, inputs, state, number % sides == 1)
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


# Cases.


@recurrent_layers.cases
def _recurrent_layers() -> Iterator[Case]:
    x = randn(2, 3, 4)
    for kind in (nn.LSTMCell, nn.GRUCell, nn.RNNCell):
        yield Case(kind(4, 5), x[0], traps=False)
    yield Case(nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True, proj_size=3), x, traps=False)
    yield Case(nn.GRU(4, 5, bias=False, bidirectional=True), x, traps=False)
    yield Case(nn.RNN(4, 5, 2, "relu"), x, traps=False)
