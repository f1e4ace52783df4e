import pytest
import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema
from torch import randn

from tests.graphs import Traced, spelled
from xnnconfigs import fx
from xnnconfigs.analysis import int8_kernels

pytestmark = pytest.mark.unit


def test_each_node_is_one_of_the_schema():
    tables = [t for t in vars(int8_kernels).values() if isinstance(t, int8_kernels.Int8Kernels)]
    names = {name for table in tables for name in table.nodes}
    assert names and not {name for name in names if not hasattr(xnnpack_graph_schema, f"XNN{name}")}


@pytest.mark.parametrize(
    "text", ["x.mT", "x[:, 1:]", "F.max_pool2d(x, 2)", "F.pixel_shuffle(x, 2)"]
)
def test_a_move_makes_no_new_value(text):
    traced = Traced(spelled(f"lambda x: {text}"), x := randn(1, 4, 2, 2))
    assert fx.op(traced.results[0]) in int8_kernels.MOVES.ops
    assert torch.isin(traced.value(traced.results[0]), x).all()
