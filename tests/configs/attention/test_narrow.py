"""A decode step reads the keys as a linear's input. The first token has one softmax of its own."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

from tests.helpers import Net
from xnnconfigs.testing import Case, check


def cached(heads, key_heads, capacity=512, batch=1, is_sloped=False):
    def step(m, x, at):
        m.k.index_copy_(2, at, x[:, :key_heads].sin())
        m.v.index_copy_(2, at, x[:, :key_heads].cos())
        mask = at[:, None] >= torch.arange(capacity)
        if is_sloped:
            mask = torch.where(mask, m.slopes * torch.arange(capacity), -torch.inf)
        return F.scaled_dot_product_attention(x, m.k, m.v, mask, enable_gqa=True)

    k, v = randn(2, batch, key_heads, capacity, 8)
    net = Net(step, k=k.clone(), v=v.clone(), slopes=randn(1, heads, 1, 1) / 99)
    spans = (2, 5), (5, 6), (0, 1), (capacity - 1, capacity), (40, 48), (48, 49)
    first, *more = ((randn(batch, heads, b - a, 8), torch.arange(a, b)) for a, b in spans)
    count = Dim("count", min=1, max=8)
    dynamic = [{2: count}, {0: count}]
    return Case(net, first, more=more, dynamic=dynamic, delegates=None, may_stay=None)


def assert_softmaxes(case, count):
    case.nodes = {"Softmax": count}
    outcome = check(case)
    assert outcome.report.fired["cached_attention"]
    assert not {"bmm", "_softmax"} & outcome.computed_outside


@pytest.mark.parametrize("is_sloped", [False, True])
@pytest.mark.parametrize(("heads", "key_heads"), [(6, 2), (2, 2), (3, 1), (1, 1)])
def test_each_grouping_of_heads(heads, key_heads, is_sloped):
    assert_softmaxes(cached(heads, key_heads, is_sloped=is_sloped), key_heads + 1)


def test_each_sample_has_its_own_first_token():
    assert_softmaxes(cached(4, 2, capacity=515, batch=2), 6)


@pytest.mark.parametrize(("heads", "capacity"), [(2, 511), (9, 512)])
def test_a_short_cache_and_a_large_group_keep_the_plain_form(heads, capacity):
    assert_softmaxes(cached(heads, 1, capacity), 1)
