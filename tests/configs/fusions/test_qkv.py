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


@pytest.mark.parametrize(
    ("function", "fires"),
    [
        (lambda a, b: (a[:, :3] + b[:, :3]) * (b[:, 3:] + a[:, 3:]), True),
        (lambda a, b: (a[:, :3] + b[:, 3:]) * (b[:, :3] + a[:, 3:]), False),
        (lambda a, b: a[:, :3].add(b[:, :3], alpha=2) * a[:, 3:].add(b[:, 3:], alpha=3), False),
        (lambda a, b: a[:, :3] + b[:, :3], False),
    ],
    ids=["both parts", "crossed", "with alpha", "one part"],
)
def test_sums_merge_only_part_for_part(function, fires):
    net = Net(lambda m, x: function(m.a(x), m.b(x.sin())), a=nn.Linear(8, 6), b=nn.Linear(8, 6))
    assert bool(check(Case(net, randn(2, 8))).report.fired["merged_sums"]) == fires


def rotated(x, angles):
    x = x.unflatten(-1, (-1, 8))
    return x * angles.cos() + torch.cat([-x[..., 4:], x[..., :4]], -1) * angles.sin()


@pytest.mark.parametrize(
    ("function", "heads", "fires"),
    [
        (lambda x, a: (rotated(x[..., :16], a), rotated(x[..., 16:40], a)), 1, True),
        (lambda x, a: (rotated(x[..., 24:], a), rotated(x[..., 8:24], a)), 1, True),
        (lambda x, a: (rotated(x[..., :16], a), rotated(x[..., 24:40], a)), 1, False),
        (lambda x, a: (rotated(x[..., :16], a), rotated(x[..., 8:24], a)), 1, False),
        (lambda x, a: (rotated(x[..., :16], a), rotated(x[..., 16:32], a * 2)), 1, False),
        (lambda x, a: (rotated(x[..., :16], a), rotated(x[..., 16:32], a)), 2, False),
        (lambda x, a: (rotated(x[..., :16], a), rotated(x[..., 16::2], a)), 1, False),
    ],
    ids=["adjacent", "keys first", "a gap", "overlap", "two tables", "by head", "with a step"],
)
def test_rotations_merge_only_side_by_side(function, heads, fires):
    fired = check(Case(function, (randn(1, 3, 48), randn(1, 3, heads, 8)))).report.fired
    assert (fired["rope"], fired["merged_rope"]) == (2, fires)
