import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.graphs import Traced, law, spelled
from xnnconfigs.analysis.limits import limits_of

pytestmark = pytest.mark.unit


CAPACITY = 12
COMPARISONS = st.builds(
    lambda form, op, shift: form.format(op=op, shift=shift),
    st.sampled_from(
        [
            "(columns {op} (at + {shift})[:, None])",
            "(at[:, None] - {shift} {op} columns)",
            "(at[:, None] - columns {op} {shift})",
            "(columns + {shift} {op} at.int()[:, None])",
        ]
    ),
    st.sampled_from(["<", "<=", ">", ">=", "==", "!="]),
    st.integers(-3, 3),
)
MASKS = st.recursive(
    COMPARISONS,
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("&|"), inner)
        | st.builds("(~{})".format, inner)
        | st.builds("{}.expand(4, -1)".format, inner)
    ),
    max_leaves=3,
)


@pytest.fixture(scope="module")
def traced():
    return Traced.of_inputs(torch.tensor([0, 3, 7, 11]))


def limits(traced, text):
    function = spelled(f"lambda at, columns: {text}")
    mask = traced.add(lambda at: function(at, torch.arange(CAPACITY)))
    return mask, limits_of(traced.editor, mask, CAPACITY)


@law
@given(MASKS)
def test_no_shown_column_is_outside_the_limits_and_exact_ones_are_the_mask(traced, text):
    mask, found = limits(traced, text)
    columns, inside = torch.arange(CAPACITY), torch.ones(4, CAPACITY, dtype=torch.bool)
    for low in found.lows:
        inside &= columns >= traced.value(low.each(traced.editor))
    for high in found.highs:
        inside &= columns < traced.value(high.each(traced.editor))
    shown = traced.value(mask)
    assert inside.equal(shown) if found.are_exact else inside[shown].all()


def test_a_sliding_window_has_its_width(traced):
    _, found = limits(traced, "(columns <= at[:, None]) & (columns > (at - 5)[:, None])")
    assert found.are_exact and found.window == 5
    assert traced.value(found.highs[0].extreme(traced.editor, torch.ops.aten.max.default)) == 12


@pytest.mark.parametrize(
    "text",
    [
        *("columns * 2 <= at[:, None]", "columns <= at[:, None] / 2", "columns <= 5"),
        *("columns + columns <= at[:, None]", "columns - at[:, None] < 2**40", "columns + 0"),
        "torch.add(columns, at[:, None], alpha=2) < 9",
    ],
)
def test_other_masks_have_no_limits(traced, text):
    _, found = limits(traced, text)
    assert not (found.lows or found.highs or found.are_exact)
