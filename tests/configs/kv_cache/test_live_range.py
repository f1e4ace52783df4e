"""A step reads what it can see, however its cache and its attention are spelled."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import xnnconfigs
from tests.helpers import Net, export, kernels, runner
from xnnconfigs.runtime import arm
from xnnconfigs.runtime.calls import Call
from xnnconfigs.testing import Case, check

T, COLUMNS = 64, torch.arange(64)
LOWEST = torch.finfo(torch.float32).min
SPANS = (0, 4), (4, 5), (5, 21), (40, 41), (48, 64), (0, 2), (2, 3)


def steps(net, spans=SPANS, **settings):
    first, *more = ((randn(1, 4, b - a, 8), torch.arange(a, b)) for a, b in spans)
    count = Dim("count", min=1, max=16)
    dynamic = [{2: count}, {0: count}]
    return Case(net, first, more=more, dynamic=dynamic, **{"delegates": None} | settings)


def caches(dtype=torch.float32):
    return {name: (randn(1, 2, T, 8) * 3).to(dtype) for name in "kv"}


def spelled(hide):
    def step(m, x, at):
        m.k.index_copy_(2, at, x[:, :2].sin())
        m.v.index_copy_(2, at, x[:, 2:].cos())
        k, v = (cache.repeat_interleave(2, 1) for cache in (m.k, m.v))
        return hide(m, x @ k.mT / 3, at[:, None]).softmax(-1) @ v

    band = torch.ones(T, T).tril().triu(-5)
    return Net(step, band=band, slopes=randn(4, 1, 1) / 9, **caches())


HIDINGS = {
    "added": ("filled length", lambda m, s, at: s + torch.where(at >= COLUMNS, 0.0, LOWEST)),
    "with a bias": (
        "filled length",
        lambda m, s, at: (s + m.slopes * (COLUMNS - at)).masked_fill(at < COLUMNS, -math.inf),
    ),
    "rows that see nothing": (
        "filled length",
        lambda m, s, at: s.masked_fill(at < COLUMNS, LOWEST).masked_fill(COLUMNS < 2, LOWEST),
    ),
    "a window that is empty at first": (
        "window",
        lambda m, s, at: torch.where((at - COLUMNS > 1) & (at - COLUMNS < 7), s, -1e9),
    ),
    "outside a window": (
        "window",
        lambda m, s, at: s.masked_fill((at < COLUMNS) | (at - 9 >= COLUMNS), -math.inf),
    ),
    "a banded table": ("window", lambda m, s, at: s.masked_fill(m.band[at[:, 0]] == 0, LOWEST)),
    "too mild a fill": ("whole capacity", lambda m, s, at: s.masked_fill(at < COLUMNS, -9.0)),
    "brought back": (
        "whole capacity",
        lambda m, s, at: s.masked_fill(at < COLUMNS, -math.inf).masked_fill(COLUMNS > 60, -2.0),
    ),
}


@pytest.mark.parametrize("name", HIDINGS)
def test_spelled_attention(name):
    read, hide = HIDINGS[name]
    outcome = check(steps(spelled(hide), may_stay=["eq"]), flow="lower")
    assert [(cache.in_place, cache.read) for cache in outcome.report.caches] == [(True, read)] * 2
    assert kernels(outcome.buffer).count("aten::index_put_") == 2
    if read == "whole capacity":
        assert "no mask hides a position" in outcome.report.caches[0].why_read


def test_a_hand_written_int8_cache_with_scales_on_the_scores():
    def step(m, x, at):
        for codes, scales, new in ((m.k, m.ks, x[:, :2]), (m.v, m.vs, x[:, 2:])):
            codes[:, :, at] = (new * 16).floor().to(torch.int8)
            scales[:, :, at] = new[..., :1].abs() / 64
        scores = x[:, :2] @ m.k.float().mT * m.ks.mT
        weights = scores.masked_fill(at[:, None] < COLUMNS, -math.inf).softmax(-1)
        return weights @ (m.v * m.vs)

    net = Net(step, ks=torch.ones(1, 2, T, 1), vs=torch.ones(1, 2, T, 1), **caches(torch.int8))
    report = check(steps(net), flow="lower").report
    assert [(cache.in_place, cache.read) for cache in report.caches] == [
        (True, "filled length")
    ] * 4


@pytest.mark.parametrize("custom", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_executorchs_quantized_cache(custom):
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401
    from executorch.examples.models.llama.source_transformation import custom_kv_cache as theirs

    def step(m, x, at):
        k, v = m.cache.update(at, x[:, :2] * 2, x[:, 2:] * 2)
        return F.scaled_dot_product_attention(x, k, v, at[:, None] >= COLUMNS, enable_gqa=True)

    cache = theirs.QuantizedKVCache(1, T, 2, 8, theirs.QuantizedCacheType.AffineAsymmetric, custom)
    report = check(steps(Net(step, cache=cache), may_stay=None), flow="lower").report
    assert [(cache.in_place, cache.read) for cache in report.caches] == [
        (True, "filled length")
    ] * 6


@pytest.mark.parametrize("pick", [lambda c, n: c[n : n + 1], lambda c, n: list(c)[n][None]])
def test_one_buffer_for_several_layers(pick):
    def step(m, x, at):
        for layer in range(2):
            pick(m.cache, layer)[:, :, at] = x.sin()
            keys = pick(m.cache, layer)
            x = F.scaled_dot_product_attention(x, keys, keys, at[:, None] >= COLUMNS)
        return x

    check(steps(Net(step, cache=randn(2, 4, T, 8)), SPANS[:3]), flow="lower")


def test_a_buffer_that_is_also_read_whole_is_not_split():
    def step(m, x, at):
        for layer in range(2):
            m.cache[layer].index_copy_(2, at, x + layer)
        return m.cache.sum(0)

    report = check(steps(Net(step, cache=randn(2, 1, 4, T, 8)), SPANS[:2]), flow="lower").report
    assert not report.fired["cache_layers"]
    assert "it is read by sum" in report.caches[0].why_read


def test_the_report_costs_the_finished_program():
    def step(m, x, at):
        m.k.index_copy_(2, at, m.project(x))
        return F.scaled_dot_product_attention(x, m.k, m.k, at[:, None] >= torch.arange(2048))

    net = Net(step, project=nn.Linear(64, 64), k=torch.zeros(1, 8, 2048, 64))
    case, shares = Case(net, (randn(1, 8, 1, 64), torch.tensor([0])), delegates=2), {}
    for flow in ("lower", "transform_and_lower"):
        report = check(case, flow=flow).report
        outside = sum(leftover.cost_us for leftover in report.leftovers)
        shares[flow] = outside / sum(stretch.cost_us for stretch in report.stretches)
        assert ("written in place" in str(report)) == (flow == "lower")
        cutters = [leftover.called for leftover in report.leftovers if leftover.cuts]
        reads = [] if flow == "lower" else ["attention_helpers"]
        assert cutters == ["index_copy", *reads]
    assert shares["lower"] < 0.3 < 0.8 < shares["transform_and_lower"]


@pytest.mark.slow
def test_a_half_cache_stays_accurate_over_2000_positions_on_arm():
    """Values with a mean would stall a sum in float16."""

    def step(m, x, at):
        m.k.index_copy_(2, at, x / 4)
        m.v.index_copy_(2, at, x + 1)
        return F.scaled_dot_product_attention(x, m.k, m.v, at[:, None] >= torch.arange(2048))

    net = Net(step, k=torch.zeros(1, 1, 2048, 16), v=torch.zeros(1, 1, 2048, 16))
    calls = [(randn(1, 1, 250, 16), torch.arange(n, n + 250)) for n in range(0, 2000, 250)]
    buffer = xnnconfigs.lower(export(net, *calls[0]), enable=["half_cache"]).buffer
    wanted = [net(*call) for call in calls][-1]
    on_host = runner(buffer)
    on_arm = arm.run(buffer, [Call(list(call)) for call in calls], "dotprod")[-1].outputs
    for got in (on_arm, [on_host(*call) for call in calls][-1]):
        torch.testing.assert_close(got[0], wanted, rtol=0, atol=2e-4)
