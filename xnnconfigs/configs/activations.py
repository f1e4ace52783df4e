"""Functions of one tensor."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import randn
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import Builder, GraphEditor, Value, fx, lowering, rewrite
from xnnconfigs.testing import Case

aten = torch.ops.aten
_UNARY = "abs neg floor ceil exp log sin cos tanh sigmoid hardswish".split()
_GELU_STEPS = frozenset("add sub mul div pow square neg tanh erf".split())
_MOST_GELU_STEPS = 14


@lowering(*(getattr(aten, name).default for name in _UNARY), keeps_half=True)
def unary(b: Builder, x: Value) -> Value:
    """abs, neg, floor, ceil, exp, log, sin, cos, tanh, sigmoid and hardswish.

    sin and cos lose accuracy beyond 1e6, and denormal numbers count as 0.
    """
    return getattr(b, b.op.overloadpacket.__name__)(x)


@unary.cases
def _unary() -> Iterator[Case]:
    functions = [getattr(aten, name) for name in _UNARY if name not in ("sin", "cos")]
    yield Case(lambda x: (x.sin(), x.cos()), randn(8, 4), more=[randn(8, 4) * 1e5])
    yield Case(lambda x: [f(x) for f in functions], randn(8, 4), extreme=True, traps=False)
    yield Case(torch.log, randn(8), more=[torch.logspace(-37, 38.5, 8)])
    yield Case(lambda x: x.sigmoid().log().exp(), randn(2, 3, 4, 5))


@lowering(aten.clamp.default, aten.hardtanh.default, aten.relu.default)
def clamp(b: Builder, x: Value, low: float | None = 0, high: float | None = None) -> Value:
    """clamp with numbers, hardtanh and relu."""
    return b.clamp(x, low, high)


@clamp.cases
def _clamp() -> Iterator[Case]:
    def several(x: torch.Tensor) -> Any:
        return x.relu(), F.relu6(x), x.clamp(max=0.5), x.clamp(1, -1), (x * 2).relu()

    yield Case(several, randn(2, 3, 4, 5), extreme=True)


@lowering(
    aten.gelu.default,
    aten.silu.default,
    aten.elu.default,
    aten.leaky_relu.default,
    aten.prelu.default,
)
def activation(b: Builder, x: Value, *settings: Any, approximate: str = "none") -> Value:
    """gelu, silu, elu, selu, leaky_relu and prelu."""
    if b.op is aten.gelu.default:
        return b.gelu(x, approximate)
    if b.op is aten.silu.default:
        return x * b.sigmoid(x)
    if b.op is aten.elu.default:
        alpha, scale, input_scale = settings
        b.require(input_scale == 1, "its input scale is not 1")
        return b.elu(x, alpha) * scale
    (slope,) = settings
    if isinstance(slope, Value):
        slope = b.reshape(slope, (-1, *[1] * (x.ndim - 2)) if x.ndim else ())
    return b.leaky_relu(x, slope)


@activation.cases
def _activation() -> Iterator[Case]:
    yield Case(F.gelu, randn(8, 4), more=[randn(8, 4) * 1e30])  # Eager's own gelu(inf) is NaN.
    for function in (torch.nn.GELU("tanh"), F.silu, F.selu, F.leaky_relu):
        yield Case(function, randn(8, 4), extreme=True, traps=False)
    yield Case(torch.nn.Sequential(torch.nn.PReLU(3), torch.nn.GELU()), randn(2, 3, 4, 5))


@rewrite(aten.mul.Tensor, aten.div.Tensor)
def spelled_gelu(graph: GraphEditor, node: Node) -> Node | None:
    """GELU written out with tanh or erf, in any order of its terms, becomes one node."""
    steps = [node]
    for step in steps:
        if fx.base_name(step) in _GELU_STEPS and len(steps) < _MOST_GELU_STEPS:
            steps += [n for n in step.all_input_nodes if n not in steps]
    if not any(fx.base_name(step) in ("tanh", "erf") for step in steps):
        return None
    far = torch.logspace(1, 12, 23, dtype=torch.float64)
    probe = torch.cat([torch.linspace(-6, 6, 97, dtype=torch.float64), far, -far])
    for x in (
        n for n in steps[1:] if fx.dtype(n) == fx.dtype(node) and fx.shape(n) == fx.shape(node)
    ):
        result = _evaluate(graph, node, x, probe)
        for form in ("none", "tanh") if result is not None else ():
            if torch.allclose(result, F.gelu(probe, approximate=form), rtol=1e-6, atol=1e-6):
                return graph.call(aten.gelu.default, x, approximate=form)
    return None


def _evaluate(graph: GraphEditor, node: Node, x: Node, probe: torch.Tensor, depth: int = 0) -> Any:
    """The node as a function of x alone, or None if it is not one."""
    constant = graph.value(node)
    if node is x or constant is not None:
        return (
            probe if constant is None else constant.reshape(()) if constant.numel() == 1 else None
        )
    if fx.base_name(node) not in _GELU_STEPS or not fx.dtype(node) or depth > _MOST_GELU_STEPS:
        return None
    values = {n: _evaluate(graph, n, x, probe, depth + 1) for n in node.all_input_nodes}
    if any(value is None for value in values.values()):
        return None
    return fx.op(node)(*map_arg(node.args, values.get), **node.kwargs)


@spelled_gelu.cases
def _spelled_gelu() -> Iterator[Case]:
    def with_tanh(x: torch.Tensor, cubic: float = 0.044715) -> torch.Tensor:
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + cubic * x**3)))

    x = randn(2, 3, 4, 5)
    yield Case(with_tanh, x, nodes={"ApproxGelu": 1, "Tanh": 0})
    yield Case(lambda x: x * (torch.erf(x / math.sqrt(2)) + 1) / 2, x, nodes={"Gelu": 1})
    yield Case(lambda x: (with_tanh(x), with_tanh(x, 0.05)), x, nodes={"ApproxGelu": 1, "Tanh": 1})
