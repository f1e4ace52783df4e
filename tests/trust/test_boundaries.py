"""The edges of patterns, windows, sizes, layouts and ranges of numbers."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge
from torch import nn, randn, tensor
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, runner
from tests.quantizers import pt2e
from xnnconfigs import Case
from xnnconfigs.configs.fusions import gelu
from xnnconfigs.core.errors import ConfigFailure
from xnnconfigs.testing import check


def holds(model, first, *more, **settings):
    loose = {"delegates": None, "may_stay": None}
    return check(Case(model, first, more=more, **loose | settings), flow="lower")


@pytest.mark.parametrize("columns", [0, slice(60, None)])
def test_an_assignment_into_a_bias_keeps_its_columns_when_the_cache_is_cut(columns):
    def attend(m, x, at):
        m.keys[:, :, at] = x
        gaps = at[:, None] - torch.arange(64)
        bias = -0.1 * gaps.float()
        bias[:, columns] = 3.0
        mask = bias.masked_fill((gaps < 0) | (gaps >= 16), -math.inf)
        return F.scaled_dot_product_attention(x, m.keys, m.keys, mask)

    steps = [(randn(1, 1, 1, 4), tensor([at])) for at in range(64)]
    assert holds(Net(attend, keys=torch.zeros(1, 1, 64, 4)), *steps).report.fired["kv_cache"]


def test_the_head_and_the_tail_of_an_axis_reach_their_bounds():
    def model(x, at):
        n = at.item()
        torch._check(n >= 0), torch._check(n < 8)
        y = x.clone()
        y[:, n + 1 :] = -1
        return y * 2, (x[:, :n] * 2).sum(1) + (x[:, n:] * 3).sum(1)

    holds(model, *[(randn(2, 8), tensor(n)) for n in (3, 0, 1, 7)])


def test_an_empty_selection_is_sorted():
    def model(x):
        return *x[x > 2].sort(), x[x > 2].argsort(descending=True, stable=True)

    holds(model, tensor([5, 1, 4, 4]), tensor([0, 0, 0, 0]), tensor([9, 0, 0, 0]))


def test_a_square_of_indices_into_a_quantized_table_plans_little_memory():
    def model(m, x):
        at = torch.arange(x.shape[0])
        return m.table((at[:, None] - at).abs().clamp(max=31)).sum(-1) @ x

    net, x = Net(model, table=nn.Embedding(32, 6)), randn(30, 8)
    program = export(net, x, dynamic=({0: Dim("n", min=2, max=256)},))
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(quantize="int8")
    (got,) = runner(xnnconfigs.lower(program, partitioner).buffer)(x)
    assert (got - net(x)).norm() < 0.02 * got.norm()
    assert partitioner.report.footprint.planned_bytes < 5e6


def test_the_highest_frequency_has_its_phase():
    def phase(x):
        spectrum = torch.stft(
            x, 32, 8, window=torch.hann_window(32), return_complex=True, center=False
        )
        return torch.atan2(spectrum.imag, spectrum.real)[:, [0, -1]]

    assert holds(phase, randn(2, 200)).report.fired["stft"]


def test_two_quantized_constants_are_not_rounded_again():
    a, b = (torch.randint(-127, 128, (64, 64), dtype=torch.int8) for _ in "ab")
    net = Net(
        lambda m, x: x @ (m.a.float() * m.s @ (m.b.float() * m.s)), a=a, b=b, s=torch.rand(64) / 1e3
    )
    holds(net, randn(3, 64))


def test_small_16_bit_numbers_keep_their_digits():
    layer, x = nn.Linear(128, 128), randn(3, 128)
    layer.weight.data[:, 0] *= 1e-7
    x[:, 0] = 1.7e9
    holds(layer.bfloat16(), x.bfloat16())
    q, k, v = (randn(1, 2, 4, 8).half() for _ in "qkv")
    inputs = q * 1000, k / 1e5, v, tensor(0.01).half()
    outcome = holds(lambda q, k, v, t: (q @ k.mT / t).softmax(-1) @ v, inputs)
    assert outcome.report.fired["attention"]


def test_fallback_kernels_get_a_channels_last_input_in_their_order():
    def model(x):
        moved = (
            x.flip(1),
            x.roll(1, 2),
            x[:, 1:],
            x[:, None],
            x.unfold(2, 2, 2),
            x.diagonal(0, 2, 3),
        )
        return *moved, x.max(1)[1], (x > 0).any(1), x.atan2(x[0, 0])

    holds(model, randn(2, 4, 6, 6).to(memory_format=torch.channels_last))


def test_as_strided_reads_the_memory_that_eager_reads():
    holds(lambda x: (x * 2).chunk(2, -1)[1].as_strided((5, 2, 4), (8, 8, 1)) * 2, randn(6, 8))
    rows = {0: Dim("rows", min=2, max=9)}
    holds(
        lambda x: (x * 2).t().as_strided((x.shape[0], 2), (4, 1)),
        randn(3, 4),
        randn(5, 4),
        dynamic=rows,
    )


def test_attention_through_an_einsum_that_permutes():
    def model(q, k, bias):
        scores = (torch.bmm(q, k.mT).view(2, 3, 4, 6) + bias).view(6, 4, 6)
        return torch.einsum("bij,bjd->ibd", scores.softmax(-1), k)

    assert holds(model, (randn(6, 4, 8), randn(6, 6, 8), randn(2, 1, 1, 6))).report.fired[
        "attention"
    ]


@pytest.mark.parametrize("fill", [-math.inf, -1e9])
def test_a_masked_nan_stays_out_of_attention_and_a_visible_one_comes_through(fill):
    q, k, v, hidden = randn(2, 3, 4, 8), randn(2, 3, 6, 8), randn(2, 3, 6, 8), torch.arange(6) > 3
    k[:, :, 5] = k[0, 0, 0] = math.nan

    def model(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v

    check(Case(model, (q, k, v, hidden)), cpu="host,dotprod")


def test_a_number_beside_a_static_int8_tensor():
    x, net = (
        randn(1, 4, 8, 8),
        Net(lambda m, x: x + m.conv(x) * 0.1, conv=nn.Conv2d(4, 4, 3, padding=1)),
    )
    model, partitioner = pt2e(net, (x,)), xnnconfigs.ExtendedXnnpackPartitioner()
    (got,) = runner(xnnconfigs.lower(torch.export.export(model, (x,)), partitioner).buffer)(x)
    assert (got - model(x)).abs().max() < 0.05 and not partitioner.report.leftovers


def test_no_walk_along_the_graph_recurses():
    def chain(x, y, ids):
        for _ in range(sys.getrecursionlimit() // 3):
            x = x.tanh() * 1.1
        return x[ids] @ y

    holds(chain, (randn(3, 4, 8), randn(2, 8, 5), tensor([2, 0])))


def test_a_matcher_that_raises_costs_its_fusion_alone(monkeypatch):
    monkeypatch.setattr(gelu, "polynomial", None)
    x, partitioner = randn(4), xnnconfigs.ExtendedXnnpackPartitioner()
    with pytest.warns(ConfigFailure, match="spelled_gelu"):
        manager = xnnconfigs.lower(export(lambda x: x * x.tanh(), x), partitioner)
    torch.testing.assert_close(runner(manager.buffer)(x)[0], x * x.tanh())
    assert "spelled_gelu: it raised TypeError" in str(partitioner.report)


def test_a_buffer_that_gets_another_s_old_value_is_right_or_refused():
    def shift(m, x):
        y = m.b * 2
        m.b.copy_(m.a)
        m.a.copy_(x)
        return y

    net = Net(shift, a=randn(3), b=randn(3))
    with pytest.raises(xnnconfigs.LoweringError, match="prepare"):
        to_edge(export(net, randn(3))).to_backend(xnnconfigs.ExtendedXnnpackPartitioner())
    holds(net, randn(3), randn(3), randn(3))


def test_the_partitioner_alone_refuses_a_while_loop_and_names_lower():
    def model(x, rounds):
        start = torch.zeros((), dtype=torch.long), x
        return torch.while_loop(lambda i, h: i < rounds, lambda i, h: (i + 1, h.tanh()), start)[1]

    with pytest.raises(xnnconfigs.LoweringError, match=r"xnnconfigs\.lower"):
        xnnconfigs.ExtendedXnnpackPartitioner().prepare(export(model, randn(3), tensor(2)))
