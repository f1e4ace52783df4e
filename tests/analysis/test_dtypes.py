import pytest
from torch import randn

from tests.graphs import Traced, integers
from xnnconfigs.analysis import dtypes

pytestmark = pytest.mark.unit


def test_only_a_cast_from_16_bits_to_float32_widens():
    traced = Traced(lambda x, n: (x.float(), x.double(), n.float()), randn(2).half(), integers(2))
    (half, count), (wide, double, counted) = traced.inputs, traced.results
    assert [dtypes.before_widening(n) for n in traced.results] == [half, double, counted]
    assert [dtypes.is_float(n) for n in (half, wide, double, count, 1.0)] == [1, 1, 0, 0, 0]
    assert dtypes.are_alike(wide, counted)
    assert not dtypes.are_alike(wide, half) and not dtypes.are_alike(wide, 1.0)
