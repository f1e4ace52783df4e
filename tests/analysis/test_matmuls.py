import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import randn

from tests.graphs import Traced, law, spelled
from xnnconfigs.analysis import matmuls

pytestmark = pytest.mark.unit


@pytest.fixture(scope="module")
def cubes():
    return Traced.of_inputs(randn(3, 3, 3), randn(3, 3, 3))


def rebuilt(traced, node):
    found, graph = matmuls.operands(node), traced.editor
    left = matmuls.permuted(graph, found.left, found.left_axes)
    right = matmuls.permuted(graph, found.right, found.right_axes)
    result = graph.call(torch.ops.aten.matmul.default, left, right)
    return traced.value(matmuls.permuted(graph, result, found.result_axes))


@law
@given(st.permutations("bik"), st.permutations("bkj"), st.permutations("bij"))
def test_an_einsum_is_a_matmul_between_permutes(cubes, left, right, result):
    equation = "{},{}->{}".format(*map("".join, (left, right, result)))
    node = cubes.add(lambda x, y: torch.einsum(equation, x, y))
    torch.testing.assert_close(rebuilt(cubes, node), torch.einsum(equation, *cubes.example))


def test_the_other_spellings(cubes):
    wanted = torch.bmm(*cubes.example)
    spellings = [torch.matmul, lambda x, y: torch.einsum("...ik,...kj->...ij", x, y)]
    for function in (*spellings, lambda x, y: torch.baddbmm(x, x, y)):
        torch.testing.assert_close(rebuilt(cubes, cubes.add(function)), wanted)


@pytest.mark.parametrize(
    "text",
    [
        *("x @ y[0, 0]", "x * y", "torch.einsum('bii,bij->bj', x, y)"),
        *("torch.einsum('bik,bkj->ij', x, y)", "torch.einsum('bik,bkj->bij', x[..., :1], y)"),
    ],
)
def test_what_is_no_matmul(cubes, text):
    assert matmuls.operands(cubes.add(spelled(f"lambda x, y: {text}"))) is None


def test_two_transposes_cancel(cubes):
    x = cubes.inputs[0]
    assert matmuls.transposed(cubes.editor, matmuls.transposed(cubes.editor, x)) is x
