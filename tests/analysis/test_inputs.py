import pytest
import torch
from torch import nn, randn
from torch.export import Dim

from tests.graphs import integers
from tests.helpers import export
from xnnconfigs.analysis import inputs
from xnnconfigs.errors import InputError

pytestmark = pytest.mark.unit


IDS, AT = torch.tensor([[7, 3, 9]]), torch.arange(4, 7)


class Decoder(nn.Module):
    def forward(self, ids, *, at):
        return ids + at


@pytest.fixture(scope="module")
def program():
    length = Dim("length", min=1, max=8)
    shapes = {"ids": {1: length}, "at": {0: length}}
    return torch.export.export(Decoder(), (IDS,), {"at": AT}, dynamic_shapes=shapes)


def test_each_form_of_a_call_gives_the_files_order(program):
    for call in ((IDS, AT), [IDS, AT], ((IDS,), {"at": AT})):
        first, second = inputs.checked(program, call)
        assert first is IDS and second is AT


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (IDS, "takes 2 inputs, and a call gives 1"),
        (3, "takes 2 inputs"),
        ({"ids": IDS, "other": AT}, r"takes \(args, kwargs\) like"),
        ((IDS, 3), "at is a tensor, not a int"),
        ((IDS.float(), AT), r"ids is int64\[1, at most 8\], not float32\[1, 3\]"),
        ((integers(1, 9), AT), "at most 8"),
        ((integers(2, 3), AT), "not int64"),
    ],
)
def test_a_call_that_does_not_fit_is_named(program, call, said):
    with pytest.raises(InputError, match=said):
        inputs.checked(program, call)


def test_at_a_ranges_ends_ids_repeat_and_positions_count_on(program):
    least, greatest = (call for _, call in inputs.range_ends(program, inputs.example(program)))
    assert [x.tolist() for x in least] == [[[7]], [4]]
    assert [x.tolist() for x in greatest] == [[[7, 3, 9, 7, 3, 9, 7, 3]], list(range(4, 12))]


def test_a_tensor_gets_the_layout_of_the_example():
    image = randn(1, 2, 3, 4)
    program = export(torch.add, image.contiguous(memory_format=torch.channels_last), image)
    last, plain = inputs.laid_out(program, [image, image.mT.contiguous().mT])
    assert (last.stride(), plain.stride()) == ((24, 1, 8, 2), (24, 12, 4, 1))
