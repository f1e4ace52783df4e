import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.graphs import law
from xnnconfigs.core.split import Split

pytestmark = pytest.mark.unit


@law
@given(st.integers(2, 60), st.booleans())
def test_each_sample_calibrates_or_is_held_out(count, in_order):
    split = Split.of(range(count), in_order)
    joined = split.calibration + split.held_out
    assert (joined if in_order else sorted(joined)) == list(range(count))
    assert len(split.held_out) == max(count // 4, 1)


def test_changed_samples_keep_their_part_and_their_source():
    split = Split(list(range(9)), [20, 21], "mine").at_most(3, 5).flat_map(lambda n: [n, -n])
    assert split == Split([0, 0, 3, -3, 6, -6], [20, -20, 21, -21], "mine")
