import math

import pytest
import torch
from torch import nn, randn

from tests.graphs import Traced, calls_of
from xnnconfigs.analysis.batch_norms import folded_norm

pytestmark = pytest.mark.unit


def folded(function, conv, variance=0.5):
    norm = nn.BatchNorm2d(4, eps=0.0 if variance == 0 else 1e-3)
    norm.running_mean.normal_(), norm.running_var.fill_(variance), norm.bias.data.normal_()
    traced = Traced(function, randn(1, 2, 5, 5), conv=conv, norm=norm)
    return folded_norm(traced.editor, calls_of(traced.graph, "batch_norm")[0]), norm


@pytest.mark.parametrize(
    "conv", [nn.Conv2d(2, 4, 3, bias=False), nn.ConvTranspose2d(2, 4, 3, groups=2)]
)
def test_the_folded_convolution_gives_the_norms_result(conv):
    (found, norm), x = folded(lambda m, x: m.norm(m.conv(x)), conv), randn(2, 2, 5, 5)
    got = torch.func.functional_call(conv, {"weight": found.weight, "bias": found.bias}, x)
    torch.testing.assert_close(got, norm(conv(x)))


def test_a_second_reader_and_an_overflow_are_refused():
    conv = nn.Conv2d(2, 4, 3)
    assert "read elsewhere" in folded(lambda m, x: m.norm(y := m.conv(x)) + y, conv)[0].reason
    assert "overflow" in folded(lambda m, x: m.norm(m.conv(x)), conv, math.nan)[0].reason
