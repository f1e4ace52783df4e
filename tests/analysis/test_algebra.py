import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.graphs import Traced, law, spelled
from xnnconfigs.analysis.algebra import factors_of, polynomial

pytestmark = pytest.mark.unit


SMALL = st.sampled_from([-2.0, 0.5, 3.0])
POLYNOMIALS = st.recursive(
    st.sampled_from(["x", "y"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), SMALL),
        st.builds("({} - {})".format, SMALL, inner),
        st.builds("({} ** {})".format, inner, st.sampled_from([2, 3])),
        st.builds("(-{})".format, inner),
        st.builds("torch.sub({}, {}, alpha=2)".format, inner, inner),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def pair():
    return Traced.of_inputs(*torch.tensor([[0.7, -1.2], [1.1, 0.4]], dtype=torch.float64).clone())


def coefficients(pair, function):
    x, y = pair.inputs
    return polynomial(pair.add(function), {x: {(1, 0): 1.0}, y: {(0, 1): 1.0}})


@law
@given(POLYNOMIALS)
def test_a_polynomial_has_the_value_of_its_expression(pair, text):
    function, (x, y) = spelled(f"lambda x, y: {text}"), pair.example
    terms = coefficients(pair, function).items()
    torch.testing.assert_close(sum(c * x**i * y**j for (i, j), c in terms), function(x, y))


@pytest.mark.parametrize(
    "text", ["x / y", "x / 0", "x**4", "x**0.5", "x.exp() + y", "x + 1e9", "x.float() * 2"]
)
def test_what_is_no_polynomial(pair, text):
    assert coefficients(pair, spelled(f"lambda x, y: {text}")) is None


def test_a_product_is_taken_apart(pair):
    x, y = pair.inputs
    found = factors_of(pair.add(lambda x, y: 3 * x**2 / (y * 4)))
    assert (found.coefficient, found.powers) == (0.75, {x: 2, y: -1})


def test_a_factor_that_cancels_or_is_0_is_not_dropped(pair):
    assert math.isnan(factors_of(pair.add(lambda x, y: x * y / y)).powers[pair.inputs[1]])
    assert math.isnan(factors_of(pair.add(lambda x, y: x * 0)).coefficient)


def test_a_leaf_stays_whole(pair):
    inner, whole = pair.add(lambda x, y: (product := x * y, product * 2))
    assert factors_of(whole, [inner]).powers == {inner: 1}
