"""An example size that equals another size must not become the only one that works."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, kernels, registry, runner
from xnnconfigs.testing import Case, check

FLOWS = ["lower", "transform_and_lower", "prepared"]


def grouped_step(m, x):
    at = torch.arange(x.shape[1])
    x = x.transpose(1, 2)
    m.keys.index_copy_(2, at, x[:, :2].sin())
    m.values.index_copy_(2, at, x[:, 2:4].cos())
    mask = torch.arange(16) <= at[:, None]
    y = F.scaled_dot_product_attention(x, m.keys, m.values, mask, enable_gqa=True)
    return y.transpose(1, 2)


@pytest.mark.parametrize(("flow", "example"), [*((flow, 2) for flow in FLOWS), ("lower", 6)])
def test_as_many_tokens_as_heads(flow, example):
    net = Net(grouped_step, keys=torch.zeros(1, 2, 16, 4), values=torch.zeros(1, 2, 16, 4))
    first, *more = (randn(1, n, 6, 4) for n in (example, 8, 1, 3))
    length = {1: Dim("length", min=1, max=8)}
    check(Case(net, first, more=more, dynamic=length, delegates=None, may_stay=None), flow=flow)


class Turned(nn.Module):
    def forward(self, input):
        y = input.sin()
        return y.mT, y, y.mT


def test_a_models_own_view_as_its_result():
    rows = {0: Dim.DYNAMIC(min=2, max=8)}
    program = torch.export.export(Turned(), (randn(4, 4),), dynamic_shapes=[rows])
    before = str(program)
    buffer = xnnconfigs.lower(program).buffer
    for x in randn(7, 4), randn(2, 4):
        torch.testing.assert_close(runner(buffer)(x), Turned()(x))
    assert not kernels(buffer)
    assert str(program) == before


def test_a_size_that_gets_fixed_is_named():
    @xnnconfigs.rewrite(torch.ops.aten.sin.default, name="mine.careless")
    def careless(graph, node):
        """Reads a dynamic size as a number."""
        int(node.meta["val"].shape[0])

    program = export(torch.sin, randn(3, 4), dynamic=({0: Dim("rows", max=8)},))
    with pytest.warns(UserWarning, match="fixed axis 0 of the input 'inputs_0'.*right for 3 alone"):
        xnnconfigs.lower(program, registry=registry(careless))
