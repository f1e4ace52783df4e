import pytest
import torch
from torch import randn

from tests.graphs import Traced, calls_of
from xnnconfigs.analysis.program_state import Constants, bytes_of

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def traced():
    def function(m, x):
        m.total.add_(x)
        shared = m.table.exp()
        return x + m.table.sin().cos(), x + m.table.repeat(9999, 1), shared + x, shared * x

    return Traced(function, randn(3), total=torch.zeros(3), table=torch.ones(3))


def test_a_written_buffer_is_state_and_no_constant(traced):
    found = Constants(traced.program)
    assert list(found.state.values()) == ["total"]
    assert [data.tolist() for data in found.data.values()] == [[1, 1, 1]]
    assert list(found.finals.values()) == traced.results[:1]
    assert bytes_of(list(found.data)) == 12


def test_what_grows_or_has_two_readers_is_not_folded(traced):
    found = Constants(traced.program)
    folds = {n: found.can_fold(calls_of(traced.graph, n)[0]) for n in ("cos", "repeat", "exp.")}
    assert folds == {"cos": True, "repeat": False, "exp.": False}
    assert not found.can_fold(traced.results[1])
