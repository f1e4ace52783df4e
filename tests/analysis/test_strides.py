import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import randn

from tests.graphs import Traced, law
from xnnconfigs.analysis import strides

pytestmark = pytest.mark.unit


@law
@given(st.permutations(range(3)), st.integers(0, 2), st.integers(1, 2))
def test_a_view_holds_the_storage_that_it_covers_without_gaps(order, start, step):
    view = torch.arange(60).view(3, 4, 5).permute(order)[start::step]
    first, span = int(view.min()), int(view.max() - view.min()) + 1
    assert strides.span_of(view.shape, view.stride()) == span
    assert strides.holds(view, first, span) == (span == view.numel())
    assert not strides.holds(view, first, span + 1) and not strides.holds(view, first - 1, 1)


def test_strides_matter_where_they_are_read_or_stored():
    image = randn(1, 2, 3, 4)
    last = image.contiguous(memory_format=torch.channels_last)
    cases = [(torch.exp, image), (torch.exp, last), (lambda x: x.as_strided((2,), (3,)), image)]
    graphs = [Traced(*case) for case in cases]
    assert [strides.strides_matter(g.editor, g.results[0]) for g in graphs] == [False, True, True]
    assert strides.viewed(graphs[0].add(lambda x: x.split(1, 1)[1])) is graphs[0].inputs[0]
    assert strides.viewed(graphs[0].results[0]) is None
    assert not strides.is_channels_last(graphs[1].add(lambda x: x[0]))
