import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.fx import Graph

from xnnconfigs.analysis.stages import staged

STEPS = st.lists(
    st.tuples(st.lists(st.integers(0, 99), max_size=3), st.integers(0, 9)), max_size=25
)


@pytest.mark.unit
@settings(derandomize=True, max_examples=200, deadline=None)
@given(STEPS)
def test_stages_run_in_order_and_none_is_needless(steps):
    graph, groups = Graph(), {}
    nodes = [graph.placeholder("x")]
    for sources, group in steps:
        nodes.append(graph.call_function(print, tuple(nodes[i % len(nodes)] for i in sources)))
        if group > 2:
            groups.setdefault(group if group > 7 else nodes[-1], []).append(nodes[-1])
    units = staged(nodes, groups.values())
    assert sorted(node for unit in units for node in unit.nodes) == nodes
    for unit in units:
        assert all((u.stage, u.inside) <= (unit.stage, unit.inside) for u in unit.inputs)
        assert not unit.stage or any(
            u.stage + (u.inside and not unit.inside) == unit.stage for u in unit.inputs
        )
