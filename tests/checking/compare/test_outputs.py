import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import randn

from tests.graphs import Traced, law
from xnnconfigs.checking.compare.outputs import OutputComparer
from xnnconfigs.checking.difference import difference_of
from xnnconfigs.checking.trial import Trial
from xnnconfigs.runtime.calls import Call

pytestmark = pytest.mark.unit


def check_of(function, x, change):
    comparer = OutputComparer({"forward": Traced(function, x).snapshot})
    trials = [Trial("a call", Call([x], "forward"), [])]
    (wanted,) = comparer.run(trials)
    (check,) = comparer.checks(trials, [change(*wanted)], [wanted])
    return check


@law
@given(st.floats(1e-6, 1e6), st.floats(1e-6, 0.1))
def test_an_error_is_a_share_of_the_largest_value(scale, share):
    wanted = torch.tensor([1.0, -0.5, 0], dtype=torch.float64) * scale
    found = difference_of(wanted + torch.tensor([0, 0, share * scale]), wanted, 1e-3)
    assert found.error == pytest.approx(share, 1e-5)
    assert bool(found.problem) == (found.error > 1e-3)


@pytest.mark.parametrize(
    ("got", "wanted"),
    [
        ([math.nan, 1], [2.0, 1]),
        ([2.0, 1], [math.nan, 1]),
        ([-1e9, 2], [-1e9, 1]),
        ([2**60 + 1], [2**60]),
        ([[1.0]], [1.0]),
        ([1], [1.0]),
    ],
)
def test_what_a_tolerance_must_not_hide(got, wanted):
    assert difference_of(torch.tensor(got), torch.tensor(wanted), None).problem


def test_a_small_output_is_judged_beside_a_large_one():
    check = check_of(lambda x: (x * 1e6, x * 1e-3), randn(9), lambda a, b: [a, b * 1.01])
    assert check.status == "mismatch" and "output 1 is off" in check.detail
    assert (
        "gives 1 outputs, not 2"
        in check_of(lambda x: (-x, x * 2), randn(9), lambda a, b: [a]).detail
    )


@pytest.mark.parametrize(
    ("index", "status"), [(0, "ok"), (2, "ok"), (1, "mismatch"), (7, "mismatch")]
)
def test_any_index_of_a_tie_passes(index, status):
    x = torch.tensor([3.0, 1, 3])
    assert check_of(lambda x: x.exp().argmax(), x, lambda _: [torch.tensor(index)]).status == status


def test_a_draw_may_differ_but_not_by_any_amount():
    def noisy(x):
        return x + torch.rand_like(x)

    assert check_of(noisy, x := randn(50), lambda _: [noisy(x)]).status == "ok"
    assert check_of(noisy, x, lambda _: [noisy(x) + 100]).status == "mismatch"
