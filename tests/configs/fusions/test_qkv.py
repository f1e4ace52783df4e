import pytest
import torch
from torch import nn, randn

from tests.helpers import Net
from xnnconfigs.testing import Case, check


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda m, x: m.a(x) * m.b(x), 5),
        (lambda m, x: m.a(x) * m.b(x) + m.b.weight, 1),
        (lambda m, x: m.a(x) * m.b(x.sin()), 1),
    ],
    ids=["many rows", "a weight is read elsewhere", "another input"],
)
def test_near_misses(function, rows):
    net = Net(function, a=nn.Linear(8, 8), b=nn.Linear(8, 8))
    assert not check(Case(net, randn(rows, 8))).report.fired["merged_linears"]


def test_wide_linears_stay_apart():
    net = Net(lambda m, x: m.a(x) * m.b(x), a=nn.Linear(8, 1025), b=nn.Linear(8, 1025))
    check(Case(net, randn(1, 8), nodes={"FullyConnected": 2}))


def test_quantized_linears_merge_with_their_scales():
    """The weights and inputs are on the grid, so nothing is rounded."""
    layers = {name: nn.Linear(64, width) for name, width in (("a", 8), ("b", 3))}
    for layer, step in zip(layers.values(), (1 / 64, 1 / 16), strict=True):
        layer.weight.data = torch.randint(-7, 8, layer.weight.shape) * step
        layer.weight.data[:, ::32] = 7 * step
    x = (randn(1, 64) * 20).round() / 32
    x[:, 0], x[:, 1] = -4, 127 / 32
    net = Net(lambda m, x: (m.a(x).sin(), m.b(x).cos()), **layers)
    check(Case(net, x, options={"quantize": "int4"}, nodes={"FullyConnected": 1}))
