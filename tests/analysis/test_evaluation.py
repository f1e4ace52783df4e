import pytest
import torch
from torch import randn

from tests.graphs import Traced, calls_of, integers
from xnnconfigs.analysis.evaluation import Evaluator

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def counter():
    def function(m, x, at):
        before = m.total * 1
        m.total.add_(x.exp())
        return before, m.table[at]

    parts = {"total": torch.zeros(2), "table": torch.arange(3.0)}
    return Traced(function, randn(2), integers(1), **parts).snapshot


ZEROS, FIRST = torch.zeros(2), integers(1)


def test_buffers_carry_over_and_are_shared_by_name(counter):
    state = {}
    first, second = Evaluator(counter, state=state), Evaluator(counter, state=state)
    assert [each.call([ZEROS, FIRST])[0][0] for each in (first, first, second)] == [0, 1, 2]
    assert Evaluator(counter).call([ZEROS, FIRST])[0][0] == 0


def test_a_rejected_call_leaves_the_buffers(counter):
    evaluator = Evaluator(counter)
    evaluator.call([ZEROS, FIRST])
    with pytest.raises(IndexError):
        evaluator.call([ZEROS, FIRST + 9], is_accepted=False)
    assert evaluator.call([ZEROS, FIRST])[0][0] == 1


def test_an_observer_may_change_a_result(counter):
    (exp,) = calls_of(counter.graph, "exp")
    evaluator = Evaluator(counter, lambda node, values, x: x * 5 if node is exp else x)
    assert [evaluator.call([ZEROS, FIRST])[0][0] for _ in range(2)] == [0, 5]


def test_a_value_reaches_the_next_call_through_a_buffer(counter):
    reached = counter.reached_from(lambda node: node is counter.inputs[0])
    assert [result in reached for result in counter.results] == [True, False]
    assert [counter.facts.value(node) is None for node in counter.stored] == [True, False]


def test_a_part_computes_only_its_results(counter):
    part = counter.up_to(calls_of(counter.graph, "exp"))
    assert Evaluator(part).call([ZEROS, FIRST + 9])[0].tolist() == [1, 1]
