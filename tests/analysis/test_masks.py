import operator

import pytest
import torch

from tests.graphs import Traced, spelled
from xnnconfigs.analysis import masks

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def pair():
    return Traced.of_inputs(torch.tensor([0.0, 1, 2]), torch.ones(3))


@pytest.mark.parametrize("name", ["lt", "le", "gt", "ge", "eq", "ne"])
def test_a_comparison_holds_where_it_says(pair, name):
    node = pair.add(getattr(operator, name))
    found = masks.comparison_of(node)
    left, right = pair.value(found.left), pair.value(found.right)
    holds = (left < right) & found.holds_if_less | (left > right) & found.holds_if_greater
    assert pair.value(node).equal(holds | (left == right) & found.holds_if_equal)
    assert found.is_order == (name not in ("eq", "ne"))


@pytest.mark.parametrize("text", ["torch.where(x > y, x, 5)", "x.masked_fill(x > y, 5)"])
def test_a_choice_is_a_where(pair, text):
    node = pair.add(spelled(f"lambda x, y: {text}"))
    parts = map(pair.value, vars(masks.where_of(node)).values())
    assert torch.where(*parts).equal(pair.value(node))


def test_logic_on_numbers_is_no_logic_of_masks(pair):
    a, b, both, either, negation = pair.add(lambda x, y: (a := x > 0, b := y > 0, a & b, a | b, ~a))
    assert masks.both_sides(both) == masks.either_side(either) == [a, b]
    assert masks.negated(negation) is a
    assert not masks.both_sides(pair.add(torch.logical_and))
    assert not masks.negated(pair.add(lambda x, y: x.logical_not()))
    assert not masks.comparison_of(both) and not masks.where_of(both)
    assert masks.before_broadcast(pair.add(lambda x, y: x.expand(2, 3).clone())) is pair.inputs[0]
    assert masks.mask_index_of([None, a]) == masks.MaskIndex(a, 1)
    assert not masks.mask_index_of([a, b]) and not masks.mask_index_of(pair.inputs[:1])
