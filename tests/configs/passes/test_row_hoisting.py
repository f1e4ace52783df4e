import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export
from xnnconfigs import fx
from xnnconfigs.testing import Case, check


def read_twice(m, x):
    y = m.layer(x)
    return y[:, 0] + y.mean(1)


def its_own_weight(m, x):
    y = m.layer(x)[0]
    return F.linear(y.sin(), y)[1]


@pytest.mark.parametrize(
    ("step", "shapes"),
    [
        (lambda m, x: (x + m.layer(x.sin()) * x[:, :1])[:, -2], [(2, 4)]),
        (lambda m, x: m.layer(F.rms_norm(m.layer(x), [4]))[1:], [(1, 3, 4)] * 2),
        (lambda m, x: m.layer(F.layer_norm(m.layer(x), [3, 4]))[:, 1], [(2, 3, 4), (2, 4)]),
        (lambda m, x: m.layer(m.layer(x).softmax(1))[:, 1], [(2, 3, 4), (2, 4)]),
        (lambda m, x: m.layer(x)[..., 1], [(2, 3, 4)]),
        (read_twice, [(2, 3, 4)]),
        (its_own_weight, [(3, 4), (3,)]),
    ],
)
def test_only_unread_rows_are_dropped(step, shapes):
    net, x = Net(step, layer=nn.Linear(4, 4)), randn(2, 3, 4)
    graph = xnnconfigs.ExtendedXnnpackPartitioner().prepare(export(net, x)).graph
    linears = [node for node in graph.nodes if fx.op(node) is torch.ops.aten.linear.default]
    assert list(map(fx.shape, linears)) == shapes
    check(Case(net, x))
