"""A file runs as its program does, or the lowering says otherwise."""

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, registry, runner
from xnnconfigs.testing import Case, check

pytestmark = pytest.mark.filterwarnings("error::xnnconfigs.errors.LoweringWarning")
LOOSE = {"delegates": None, "may_stay": None}
FLOWS = ["lower", "transform_and_lower"]


def test_lookalikes_of_a_pattern_are_left_alone():
    def step(x, ids, at):
        q = x.view(1, 2, 3, 8)
        wide = q[:, :1, None].repeat(1, 1, 1, 1, 2).reshape(1, 2, 3, 8)
        floored = torch.div(x, 0.125, rounding_mode="floor") * (0.125 / 2**0.5)
        return (
            torch.zeros_like(x).index_copy(0, at, x[:2]),
            torch.ones(2, 300, dtype=torch.uint8)[:, : x.shape[1] * 37].sum(-1) + ids[0],
            torch.full_like(x, 1700000001.0, dtype=torch.float64)[0] - 1700000000.0,
            F.scaled_dot_product_attention(q, q, q, torch.logical_and(ids, ids[:, None] >= 0)),
            F.scaled_dot_product_attention(q, wide, wide),
            0.5 * x * (1 + torch.erf(floored)),
            ids * torch.rsqrt((ids**2.0).mean(-1, True) + 1e-5),
        )

    check(Case(step, (randn(6, 8), torch.tensor([5, 0, 2]), torch.tensor([0, 4])), **LOOSE))


@pytest.mark.parametrize("flow", FLOWS)
def test_buffers_that_feed_each_other(flow):
    def step(m, x, at):
        old, written = m.a.clone(), m.c.index_copy(0, at, x[:1])
        m.a[0:2] = m.b
        m.b[0:2] = old
        m.c.copy_(written * 0.5)
        m.older.copy_(m.old)
        m.old.copy_(x)
        m.twin.copy_(m.old)
        return old, written, m.older + m.twin

    net = Net(step, **{name: randn(2, 4) for name in ("a", "b", "c", "old", "older", "twin")})
    first, *more = ((randn(2, 4), torch.tensor([n % 2])) for n in range(4))
    check(Case(net, first, more=more, **LOOSE), flow=flow)


def test_one_programs_zero_buffer_says_nothing_of_anothers():
    zero, full = (Net(lambda m, x: x * m.c.add_(1), c=make(4)) for make in (torch.zeros, randn))
    partitioner, x = xnnconfigs.ExtendedXnnpackPartitioner(), randn(4)
    partitioner.prepare(export(zero, x))
    buffer = to_edge(export(full, x)).to_backend(partitioner).to_executorch().buffer
    torch.testing.assert_close(runner(buffer)(x)[0], full(x))


@pytest.mark.parametrize("flow", [*FLOWS, "to_backend"])
def test_a_convolution_keeps_its_bound_inside_and_outside_the_delegate(flow):
    def step(m, x):
        return m.inside(x), m.outside(x[:, :20].double())

    net = Net(step, inside=nn.Conv1d(80, 2, 3), outside=nn.Conv1d(20, 1, 1).double())
    length = {2: Dim("length", min=16, max=3000)}
    check(
        Case(net, randn(1, 80, 100), more=[randn(1, 80, 3000)], dynamic=length, **LOOSE), flow=flow
    )


def test_a_dynamic_axis_from_zero_can_be_empty():
    def step(x):
        pooled = F.max_pool2d(x.view(-1, 1, 2, 4), 2)
        return x.sum(0), x.T @ x, x.softmax(0), x.mean(0), pooled

    rows = {0: Dim("rows", min=0, max=4)}
    check(Case(step, randn(3, 8), more=[randn(0, 8), randn(1, 8)], dynamic=rows))


@pytest.mark.parametrize("flow", FLOWS)
def test_an_op_without_a_kernel_is_decomposed(flow):
    check(Case(lambda x, w: torch.addmv(x, w, x), (randn(4), randn(4, 4))), flow=flow)


def test_an_op_that_cannot_run_is_named_with_its_line_and_refusal():
    refusing = xnnconfigs.lowering(torch.ops.aten.lgamma.default, name="mine")(
        lambda b, x: xnnconfigs.Refusal("it is too hard")
    )
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(registry=registry(refusing))
    words = r"no kernel for aten.lgamma.default \(.*test_no_silent_faults.py:\d+.*it is too hard"
    with pytest.raises(xnnconfigs.LoweringError, match=words):
        xnnconfigs.lower(export(Gamma(), randn(4)), partitioner)
    assert "cannot run: the stock runtime has no kernel for aten.lgamma" in str(partitioner.report)


class Gamma(nn.Module):
    def forward(self, x):
        return x.lgamma()


def test_an_upstream_config_that_raises_loses_the_node(stock_max):
    case = Case(lambda x: x.sin().max(1, True)[0].cos(), randn(1, 8, 4, 4), refused="raises")
    assert check(case, registry=stock_max).report.delegates == 2
