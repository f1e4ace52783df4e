import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

from tests.helpers import Net
from xnnconfigs.testing import Case, check

LOWEST = torch.finfo(torch.float32).min


def with_sinks(m, q, k, v, keep):
    scores = q @ k.mT * 0.3 + torch.where(keep, 0.0, LOWEST)
    sinks = m.by_head[..., :1, :1].expand(q.shape[0], -1, q.shape[2], -1)
    joined = torch.cat([scores, sinks], -1)
    return (joined - joined.max(-1, True).values).softmax(-1)[..., :-1] @ v


def merged_heads(m, q, k, v, keep):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)).view(2, 3, -1, 6)
    weights = scores.masked_fill(~keep, LOWEST).flatten(0, 1).softmax(-1)
    return torch.bmm(F.dropout(weights, 0.1, False), v.flatten(0, 1))


def by_einsum(m, q, k, v, keep):
    scores = torch.einsum("bqhd,bkhd->bhqk", q.transpose(1, 2), k.transpose(1, 2))
    return torch.einsum("bhqk,bhkd->bqhd", (scores - m.by_head).softmax(-1), v)


def upcast(m, q, k, v, keep):
    q, k, v = (x.half() for x in (q, k, v))
    scores = q.float() @ k.float().mT + (1 - keep.float()) * -1e4
    return scores.softmax(-1).half() @ v


FORMS = [
    with_sinks,
    merged_heads,
    by_einsum,
    lambda m, q, k, v, keep: torch.where(keep, q @ k.mT, -math.inf).softmax(-1) @ v,
    lambda m, q, k, v, keep: ((q @ k.mT).masked_fill(~keep, -9.0) / 3 + m.by_head).softmax(3) @ v,
    lambda m, q, k, v, keep: (50 * (q @ k.mT / 50).tanh() + m.by_head).softmax(-1) @ v,
    lambda m, q, k, v, keep: (q @ k.mT * m.by_head[..., :1]).softmax(-1) @ v,
    lambda m, q, k, v, keep: ((q @ k.mT * m.by_head).softmax(-1) * m.by_head) @ v,
]
NEAR_MISSES = [
    lambda m, q, k, v, keep: (q @ k.mT).softmax(-2) @ v,
    lambda m, q, k, v, keep: (q @ k.mT + m.by_head).tanh().softmax(-1) @ v,
    lambda m, q, k, v, keep: (w := (q @ k.mT).softmax(-1)) @ v + w.sum(-1, True),
    lambda m, q, k, v, keep: (q @ k.mT).softmax(-1).masked_fill(~keep, 0) @ v,
    lambda m, q, k, v, keep: (q @ k.mT * -2).softmax(-1) @ v,
    lambda m, q, k, v, keep: (q @ k.mT).softmax(-1)[..., :-1] @ v[:, :, 1:],
    lambda m, q, k, v, keep: ((s := q @ k.mT) - s.amax(-2, True)).softmax(-1) @ v,
    lambda m, q, k, v, keep: ((s := q @ k.mT) + s * 2).softmax(-1) @ v,
    lambda m, q, k, v, keep: (q @ k.mT).softmax(-1).mT @ q,
]


def inputs(rows):
    keep = randn(2, 1, rows, 6) > -0.5
    keep[0, 0, 1] = False
    return randn(2, 3, rows, 8), randn(2, 3, 6, 8), randn(2, 3, 6, 5), keep


def together(forms, **settings):
    parts = nn.ModuleList(Net(form, by_head=randn(1, 3, 1, 6)) for form in forms)

    def run(m, q, *rest):
        return [part(q + n / 8, *rest) for n, part in enumerate(m.parts)]

    return Case(Net(run, parts=parts), inputs(4), **settings)


def test_each_form_is_fused_and_stays_in_one_delegate():
    rows = {2: Dim("rows", min=2, max=9)}
    case = together(FORMS, more=[inputs(9)], dynamic=[rows, None, None, rows])
    assert check(case).report.fired["attention"] == len(FORMS)


def test_near_misses():
    report = check(together(NEAR_MISSES, may_stay=None, delegates=None)).report
    assert not report.fired["attention"]
    assert "something else reads" in str(report)


def test_an_upcast_in_a_16_bit_model():
    assert check(together([upcast])).report.fired["attention"]


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_a_fill_hides_an_infinite_score(fill):
    def attend(q, k, v, keep):
        return (q @ k.mT).masked_fill(~keep, fill).softmax(-1) @ v

    q, k, keep = randn(2, 4, 8).abs(), randn(2, 6, 8), torch.arange(6) < 4
    k[:, 4], k[:, 5] = math.inf, -math.inf
    assert check(Case(attend, (q, k, randn(2, 6, 5), keep))).report.fired["attention"]
