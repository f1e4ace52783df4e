import pytest
import torch
from torch import randn
from torch.export import Dim

from tests.graphs import Traced
from xnnconfigs.analysis import constants

pytestmark = pytest.mark.unit


TABLE = torch.arange(6.0).view(2, 3)


@pytest.fixture(scope="module")
def traced():
    def function(m, x):
        known = [m.table, m.table.t() * 2, x.new_ones(3) + m.table, torch.full_like(x, 4)]
        return [*(y + 0 for y in known), x + m.table, torch.rand(2), torch.ones(2**13, 2**12)]

    return Traced(function, randn(2, 3), table=TABLE)


def test_what_follows_from_constants_and_shapes_is_computed(traced):
    wanted = [TABLE, TABLE.t() * 2, TABLE + 1, torch.full((2, 3), 4.0)]
    for node, value in zip(traced.results, wanted, strict=False):
        assert constants.contents(traced.editor, node).equal(value)
    table = traced.results[0].args[0]
    assert constants.contents(traced.editor, table) is constants.value_of(traced.editor, table)


def test_inputs_draws_and_huge_tensors_are_not(traced):
    for node in (*traced.results[4:], 3):
        assert constants.contents(traced.editor, node) is None


def test_a_dynamic_shape_and_a_written_buffer_are_not_constant():
    def function(m, x):
        return m.total.add_(1) * 2, torch.ones_like(x)

    traced = Traced(function, randn(4), dynamic=({0: Dim("n", max=9)},), total=torch.zeros(1))
    assert not any(constants.is_constant(traced.editor, node) for node in traced.results)


def test_one_number_throughout(traced):
    def number(node):
        return constants.scalar(traced.editor, node)

    assert number(2.5) == 2.5 and number(None) is None
    assert number(traced.add(lambda x: x.new_full((2,), 7))) == 7
    assert number(traced.add(torch.zeros_like)) == 0
    assert number(traced.editor.constant(torch.ones(3))) == 1
    assert number(traced.editor.constant(TABLE)) is number(traced.inputs[0]) is None
    assert constants.fill_value(traced.editor, traced.editor.constant(torch.tensor([3]))) == 3
