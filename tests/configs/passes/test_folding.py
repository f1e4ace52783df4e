import torch
from torch import nn, randn

import xnnconfigs
from tests.helpers import Net, export, kernels
from xnnconfigs.testing import Case, check


def test_a_mutable_buffer_is_never_folded():
    net = Net(lambda m, x: x * m.count.add_(1).sqrt(), count=torch.ones(4))
    check(Case(net, randn(4), more=[randn(4), randn(4)]))


def test_a_random_op_is_never_folded():
    buffer = xnnconfigs.lower(export(lambda x: x + torch.rand(4), randn(4))).buffer
    assert "aten::rand" in kernels(buffer)


def test_a_broadcast_is_not_stored():
    net = Net(lambda m, x: x * (m.row[:, None] + m.row).expand(2, -1, -1), row=randn(512))
    assert len(check(Case(net, randn(2, 512, 512))).buffer) < 50_000


def test_a_weight_that_delegates_share_is_stored_once():
    def step(m, x):
        return (m.layer(x).cumsum(0) * 2) @ m.layer.weight.t()

    net = Net(step, layer=nn.Linear(256, 256))
    outcome = check(Case(net, randn(2, 256), delegates=2, may_stay=["cumsum"]))
    assert len(outcome.buffer) < 1.1 * 256 * 256 * 4
