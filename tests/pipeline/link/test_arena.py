from itertools import combinations
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.graphs import law
from xnnconfigs.pipeline.link.arena import Storage, place

pytestmark = pytest.mark.unit


@law
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9), st.integers(0, 4)), max_size=9))
def test_what_is_alive_together_lies_apart_and_aligned(wishes):
    storages = [Storage(size, at, at + life, [(SimpleNamespace(), 0)]) for size, at, life in wishes]
    size = place(storages, 16)
    starts = {each: each.tensors[0][0].allocation_info.memory_offset for each in storages}
    assert all(start % 16 == 0 and start + each.size <= size for each, start in starts.items())
    for a, b in combinations(storages, 2):
        are_apart = starts[a] + a.size <= starts[b] or starts[b] + b.size <= starts[a]
        assert are_apart or a.last < b.first or b.last < a.first


def test_what_takes_turns_shares_its_place():
    assert place([Storage(64, at, at) for at in range(5)], 16) == 64
