import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.export import Dim

from tests.graphs import Traced, integers, law, spelled
from xnnconfigs.analysis import positions

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def traced():
    return Traced.of_inputs(torch.tensor([-4, 0, 3]), dynamic=({0: Dim("n", max=9)},))


def added(traced, text):
    return traced.add(spelled(f"lambda at: {text}"))


@law
@given(st.lists(st.sampled_from(["+ 2", "- 5", "+ 0", "[None]", "* 1"]), max_size=4))
def test_what_is_taken_off_adds_up_again(traced, steps):
    node = added(traced, "(" * len(steps) + "at" + "".join(f" {step})" for step in steps))
    found = positions.shifted(node)
    assert (traced.value(found.base) + found.offset == traced.value(node)).all()


@pytest.mark.parametrize(
    ("text", "least"),
    [
        *(("torch.arange(4)", 0), ("(torch.arange(4) + 3)[1:, None]", 3)),
        *(("torch.arange(4) + at.shape[0]", 0), ("torch.arange(4) + -2", -2)),
        *(("at + 1", -math.inf), ("torch.arange(4.0)", -math.inf)),
        ("torch.arange(4) + (at.shape[0] - 2)", -math.inf),
    ],
)
def test_the_least_position(traced, text, least):
    assert positions.least(traced.editor, added(traced, text)) == least


def test_a_written_position_is_not_negative():
    traced = Traced.of_inputs(integers(3))
    shown, strict = added(traced, "(torch.arange(8) <= at[:, None], torch.arange(8) < at[:, None])")
    assert not positions.shows_first_column(traced.editor, shown)
    positions.written_positions(traced.editor).add(traced.inputs[0])
    assert positions.shows_first_column(traced.editor, shown)
    assert not positions.shows_first_column(traced.editor, strict)
    assert not positions.shows_first_column(traced.editor, added(traced, "at != 1"))


def test_columns(traced):
    def first(node):
        return positions.first_column(traced.editor, node, 4)

    assert first(added(traced, "(torch.arange(4) + 3)[None]")) == 3
    assert first(traced.editor.constant(torch.arange(5, 9))) == 5
    assert first(traced.editor.constant(torch.tensor([0, 1, 3, 2]))) is None
    for text in (
        "torch.arange(5)",
        "torch.arange(4) * 2",
        "torch.arange(4.0)",
        "torch.arange(4)[:, None]",
    ):
        assert first(added(traced, text)) is None


def test_only_small_counts_are_exact_in_float(traced):
    assert positions.is_exact_in_float(added(traced, "torch.arange(at.shape[0]) + 1"))
    for text in ("torch.arange(2**25)", "torch.arange(4) + 2**25", "at"):
        assert not positions.is_exact_in_float(added(traced, text))
