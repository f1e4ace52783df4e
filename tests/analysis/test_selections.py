import pytest
import torch
from torch import randn

from tests.graphs import Traced, calls_of, spelled
from xnnconfigs.analysis import selections

pytestmark = pytest.mark.unit


def test_indices_pick_the_values_of_their_op():
    def function(x):
        return x.argmax(), x.argmin(0), x.topk(2, 1)[1].int(), x.sort(stable=True)[1], x.topk(2)[0]

    traced = Traced(function, x := randn(3, 4))
    *picks, values = map(selections.pick_of, traced.results)
    wanted = [x.max(), x.amin(0), x.topk(2, 1)[0], x.sort()[0]]
    for pick, node, picked in zip(picks, traced.results, wanted, strict=False):
        assert pick.values_at(x, traced.value(node)).flatten().equal(picked.flatten())
    assert [pick.orders_equals for pick in picks] == [True, True, False, True]
    assert values is None and picks[0].values_at(x, torch.tensor(12)) is None


def test_a_maximum_selects_only_if_its_index_is_read():
    traced = Traced(lambda x: (x.max(0)[0], x.max(1)[1]), randn(3, 4))
    assert list(map(selections.is_ranking, calls_of(traced.graph, "max"))) == [False, True]


def test_dropout_that_is_off_draws_nothing():
    traced = Traced.of_inputs(randn(1, 2, 3))
    texts = ["torch.rand_like(x)", "F.dropout(x)", "F.dropout(x, training=False)", "x.exp()"]
    nodes = [traced.add(spelled(f"lambda x: {text}")) for text in texts]
    assert list(map(selections.is_draw, nodes)) == [True, True, False, False]
