"""Snake, the activation of vocoders, as a fusion and as a custom op."""

from collections.abc import Iterator

import torch
from torch import nn, rand, randn
from torch.fx import Node

import xnnconfigs
from xnnconfigs import Builder, Config, GraphEditor, Refusal, Value, fx, match
from xnnconfigs.testing import Case

aten = torch.ops.aten


def _snake(x: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    return x + torch.sin(a * x) ** 2 / a


@xnnconfigs.composite(_snake, name="snake.op")
def snake(b: Builder, x: Value, a: Value) -> Value:
    """The op `snake(x, a)`, which a model may also call itself.

    Written so, its first and last factor join the convolutions on either side.
    """
    y = x * a
    return (y + b.sin(y) ** 2) * (1 / a)


@xnnconfigs.rewrite(aten.add.Tensor, name="snake.fusion")
def fusion(graph: GraphEditor, node: Node) -> Node | None:
    """`x + sin(a * x) ** 2 / a` with a constant a, also with a factor of 1 / (a + 1e-9)."""
    for x, term in match.sum(node):
        for wave, divisor in _waves(graph, term):
            for a, operand in match.product(wave.args[0]):
                frequency = graph.value(a)
                if operand is not x or frequency is None or fx.dtype(x) != fx.dtype(node):
                    continue
                if divisor.shape != frequency.shape or not divisor.allclose(frequency, 1e-6, 0):
                    raise Refusal("it divides by another number than its frequency")
                if not frequency.abs().min() > 1e-4:
                    raise Refusal("a frequency is next to 0")
                return graph.fuse(snake, x, a)
    return None


def _waves(graph: GraphEditor, term: Node) -> Iterator[tuple[Node, torch.Tensor]]:
    """The sine and the constant of `sin(...) ** 2 / constant`."""
    for pairs, exponent in ((match.quotient(term), 1), (match.product(term), -1)):
        for square, other in pairs:
            power, constant = match.power(square), graph.value(other)
            is_wave = power and power.exponent == 2 and match.call(power.base, aten.sin.default)
            if power and is_wave and constant is not None:
                yield power.base, constant**exponent


@xnnconfigs.hookimpl
def xnnconfigs_configs() -> list[Config]:
    return [fusion, snake]


# Cases.


class _Snake(nn.Module):
    """As DAC and BigVGAN spell it."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.a = nn.Parameter(rand(1, channels, 1) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + (self.a + 1e-9).reciprocal() * torch.sin(self.a * x).pow(2)


@fusion.cases
def _fusion() -> Iterator[Case]:
    x, a, beta = randn(2, 4, 9), rand(4, 1) + 0.5, rand(4, 1) + 0.5
    block = nn.Sequential(nn.Conv1d(4, 4, 3), _Snake(4), nn.Conv1d(4, 4, 1))
    yield Case(block, x, nodes={"Sin": 1, "Multiply": 0})

    def beside_a_near_miss(x: torch.Tensor) -> list[torch.Tensor]:
        return [x + torch.sin(a * x) ** 2 / divisor for divisor in (a, beta)]

    yield Case(beside_a_near_miss, x, nodes={"Div": 1}, traps=False)


@snake.cases
def _op() -> Iterator[Case]:
    yield Case(snake, (randn(2, 4, 9), rand(4, 1) + 0.5))
