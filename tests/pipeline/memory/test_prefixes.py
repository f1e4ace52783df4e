import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import randn

from tests.graphs import Traced, law
from xnnconfigs.pipeline.memory import prefixes

pytestmark = pytest.mark.unit


aten = torch.ops.aten
CACHE = torch.arange(2 * 6 * 2, dtype=torch.float32).view(1, 2, 6, 2)


@pytest.fixture(scope="module")
def cache():
    return Traced.of_inputs(CACHE)


@law
@given(st.integers(-4, 3), st.integers(-1, 1), st.integers(1, 2))
def test_an_aliased_slice_is_the_run_of_bytes_at_its_offset(cache, dim, start, step):
    piece = cache.editor.call(aten.slice_copy.Tensor, cache.inputs[0], dim, start, 2, step)
    offset, wanted = prefixes._offset(piece), cache.value(piece).flatten()
    assert (offset is not None) == (dim % 4 < 2 and start >= 0 and step == 1)
    if offset is not None:
        assert CACHE.flatten()[offset // 4 :][: len(wanted)].equal(wanted)


def test_only_an_aligned_slice_that_delegates_alone_read_is_shared():
    traced = Traced.of_inputs(randn(9, 2))
    call, (write,) = traced.editor.call, traced.inputs
    pieces = [call(aten.slice_copy.Tensor, write, 0, start, 8) for start in (0, 1, 2, 4)]
    readers = [call(aten.exp.default, piece) for piece in pieces]
    assert prefixes.shared_slices([write], readers[:3]) == [pieces[0], pieces[2]]
