import pytest
from torch import nn, randn

from tests.helpers import Net
from xnnconfigs.testing import Case, check


@pytest.mark.parametrize("length", [780, 781])
def test_wide_lines_of_any_geometry_are_products(length):
    shapes = [(3, 1, 1), (3, 1, 0), (3, 2, 2), (3, 3, 1), (2, 1, 3), (2, 2, 0), (2, 2, 1)]
    lines = nn.ModuleList(nn.Conv1d(5, 256, *shape) for shape in shapes)
    net = Net(lambda m, x: [line(x) for line in m.lines], lines=lines)
    check(Case(net, randn(2, 5, length), nodes={"FullyConnected": len(shapes), "Conv2d": 0}))
