import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.graphs import Traced, spelled
from xnnconfigs.analysis.layers import convolution_of, is_layer, linear_of

pytestmark = pytest.mark.unit


@pytest.mark.parametrize(
    "text", ["F.linear(x, w.t(), b)", "torch.addmm(b, x, w)", "x @ w", "torch.mm(x, w)"]
)
def test_each_form_of_a_linear(text):
    traced = Traced(spelled(f"lambda x, w, b: {text}"), randn(2, 3), randn(3, 4), randn(4))
    found = linear_of(traced.results[0])
    x, weight, bias = map(traced.value, (found.x, found.weight, found.bias or 0))
    got = x @ (weight.t() if found.has_outputs_first else weight) + bias
    torch.testing.assert_close(got, traced.value(traced.results[0]))


def test_what_is_no_linear():
    def function(x, w):
        return torch.addmm(x, x, w, beta=2), x @ w[None], x + w

    results = Traced(function, randn(3, 3), randn(3, 3)).results
    assert not any(map(linear_of, results)) and not any(map(convolution_of, results))
    assert not is_layer(results[-1])


@pytest.mark.parametrize(
    "conv",
    [
        nn.Conv2d(4, 6, (2, 3), padding="same", dilation=(1, 2)),
        nn.Conv2d(4, 8, 3, 2, 1, groups=4),
        nn.Conv2d(4, 6, 3, padding="valid"),
        nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2),
    ],
)
def test_each_form_of_a_convolution(conv):
    traced = Traced(lambda m, x: m.conv(x), x := randn(1, 4, 6, 7), conv=conv)
    found = convolution_of(traced.results[0])
    rows = found.by_output(conv.weight).flatten(1)
    assert len(rows) == conv.out_channels and found.is_depthwise == (conv.groups == 4)
    padded, weight = F.pad(x, found.extra_pad), found.from_rows(rows)
    got = torch.ops.aten.convolution(padded, weight, conv.bias, *found.geometry)
    torch.testing.assert_close(got, conv(x))
