import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.graphs import law
from xnnconfigs.hub.decoders.ring import RingLayer

pytestmark = pytest.mark.unit


WINDOW, CHUNK = 4, 3


@law
@given(st.lists(st.integers(1, CHUNK), min_size=1, max_size=9))
def test_each_query_sees_exactly_its_window(counts):
    ring, start = RingLayer(WINDOW + CHUNK), 0
    ring.lazy_initialization(*torch.zeros(2, 1, 1, 1, 1))
    for count in counts:
        at = torch.arange(start, start + count)
        length, offsets = ring.get_mask_sizes(count)
        positions = torch.arange(length) + offsets
        keys, values = ring.update(at.view(1, 1, -1, 1) + 100.0, at.view(1, 1, -1, 1) + 200.0)
        for query in at.tolist():
            seen = (positions <= query) & (positions > query - WINDOW)
            wanted = list(range(max(query - WINDOW + 1, 0), query + 1))
            assert sorted((keys.flatten()[seen] - 100).tolist()) == wanted
            assert (values.flatten()[seen] - 200).tolist() == positions[seen].tolist()
        start += count
