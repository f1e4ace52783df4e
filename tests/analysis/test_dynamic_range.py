import pytest
import torch
from torch import nn, randn

from tests.graphs import Traced, spelled
from xnnconfigs.analysis.dynamic_range import bounded, pooled_whole

pytestmark = pytest.mark.unit


def test_pixels_stay_bounded_through_moderate_steps_alone():
    def function(m, pixels, other):
        x = pixels.float() / 255
        moderate = [x, m.norm(m.conv(x)).relu(), x[..., :99999], x / m.deviation]
        return [*moderate, x.exp(), x * 1e9, x + other, x / (x + 1), x / 0, x + m.mask]

    parts = {"conv": nn.Conv2d(3, 3, 1), "norm": nn.BatchNorm2d(3), "deviation": torch.rand(4) + 1}
    inputs = torch.zeros(1, 3, 4, 4, dtype=torch.uint8), randn(4)
    traced = Traced(function, *inputs, **parts, mask=torch.tensor([0, 0, 0, -1e9]))
    found = bounded(traced.editor, traced.graph)
    assert [node in found for node in traced.results] == [True] * 4 + [False] * 6


@pytest.mark.parametrize(
    ("text", "is_pooled"),
    [
        ("m.conv(x).relu().mean((2, 3))", True),
        ("F.adaptive_avg_pool2d(F.max_pool2d(x * 2, 2), 1).flatten(1).softmax(1)", True),
        ("m.head(x[:, :2].flatten(1))", True),
        ("x.mean(3).sum()", False),
        ("x[..., 1:].mean((2, 3))", False),
        ("x.tanh().mean((2, 3))", False),
        ("(x * m.mask).mean((2, 3))", False),
        ("F.conv2d(x, m.conv.weight, stride=3).mean((2, 3))", False),
        ("x.mean((2, 3)), x.flatten(1)", False),
    ],
)
def test_every_pixel_must_reach_a_pooling(text, is_pooled):
    parts = {"conv": nn.Conv2d(3, 3, 1), "head": nn.Linear(32, 2), "mask": torch.eye(4)}
    traced = Traced(spelled(f"lambda m, x: ({text})"), randn(1, 3, 4, 4), **parts)
    assert (traced.inputs[0] in pooled_whole(traced.graph)) == is_pooled
