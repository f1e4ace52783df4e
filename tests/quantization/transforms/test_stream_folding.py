import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.graphs import Traced
from xnnconfigs.quantization.basis import Transform
from xnnconfigs.quantization.formats import INT4
from xnnconfigs.quantization.layers import Weights
from xnnconfigs.quantization.plan import Choice, Plan
from xnnconfigs.quantization.plan_builder import PlanBuilder
from xnnconfigs.quantization.transforms.stream_folding import fold_streams

pytestmark = pytest.mark.unit


ROTATION = torch.linalg.qr(torch.arange(64.0).view(8, 8).square().sin()).Q
GAIN = torch.linspace(0.5, 2, 8)


class Rotating:
    def transform(self, activation):
        return Transform(blocks=ROTATION)


def block(m, x):
    h = x + m.down(m.up(F.rms_norm(x, (8,), m.gain)).relu())
    return h + 0


def folded(function, x):
    parts = {"up": nn.Linear(8, 12, bias=False), "down": nn.Linear(12, 8, bias=False)}
    method = Traced(function, x, **parts, gain=GAIN).method()
    layers = Weights().layers_of(method)
    builder = PlanBuilder(Plan(), [method], layers)
    builder.choices = {layer.weight: Choice(INT4) for layer in layers}
    fold_streams(builder, Rotating())
    return builder, parts


def test_the_folded_weights_compute_the_block_in_the_rotated_basis():
    builder, parts = folded(block, x := randn(3, 8))
    up, down = (choice.matrix_of(weight) for weight, choice in builder.choices.items())
    turned = x @ ROTATION
    got = turned + F.linear(F.linear(F.rms_norm(turned, (8,)), up).relu(), down)
    wanted = x + parts["down"](parts["up"](F.rms_norm(x, (8,), GAIN)).relu())
    torch.testing.assert_close(got @ ROTATION.t(), wanted)
    plans = builder.nodes.values()
    assert sorted(each.is_undone for plan in plans for each in plan.operands.values()) == [0, 0, 1]
    assert sum(plan.drops_gain for plan in plans) == 1


@pytest.mark.parametrize(
    ("function", "x"),
    [
        (block, randn(3, 8).index_fill(1, torch.tensor(2), -1e9)),
        (lambda m, x: (block(m, x), m.up(x.tanh()), m.down(x.repeat(1, 2)[:, :12])), randn(3, 8)),
        (lambda m, x: x + m.down(m.up(x)), randn(3, 8)),
    ],
    ids=["a mask in the stream", "weights that are read elsewhere", "no norm"],
)
def test_near_misses(function, x):
    builder, _ = folded(function, x)
    assert not any(choice.before or choice.after for choice in builder.choices.values())
