import pytest
import torch

from xnnconfigs.analysis import graph

pytestmark = pytest.mark.unit


def chain(length):
    whole = torch.fx.Graph()
    nodes = [whole.placeholder("x")]
    for _ in range(length):
        nodes.append(whole.call_function(torch.ops.aten.add.Tensor, (nodes[-1], nodes[-1])))
    whole.output(nodes[-1])
    return nodes


def test_a_deep_graph_is_walked_in_order():
    nodes = chain(3000)
    assert graph.behind(nodes[-1], lambda node: node.all_input_nodes) == nodes


def test_neighbours_and_operands():
    nodes = chain(6)
    assert graph.nearby(nodes[-1], [torch.ops.aten.add.Tensor], 3) == nodes[:-4:-1]
    assert graph.nearby(nodes[-1], [], 3) == [nodes[-1]]
    assert graph.operands_of(nodes[1]) == [nodes[0]] * 2
    assert list(filter(graph.is_result, nodes)) == [nodes[-1]]
