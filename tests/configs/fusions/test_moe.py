import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

from tests.helpers import Net, kernels
from xnnconfigs.testing import Case, check


def routed(m, x):
    ids = m.router(x).topk(2)[1].flatten()
    return torch.bmm(m.stack[ids], x.repeat_interleave(2, 0)[..., None])[..., 0]


def test_one_token_of_a_fixed_size():
    net = Net(routed, router=torch.nn.Linear(8, 4), stack=randn(4, 6, 8))
    case = Case(
        net, randn(1, 8), more=[randn(1, 8) for _ in range(3)], may_stay=["topk"], delegates=2
    )
    assert "aten::bmm" not in kernels(check(case, flow="lower").buffer)


def test_quantize_reaches_the_experts():
    """The weights and inputs are on the grid, so nothing is rounded."""
    stack = torch.randint(-7, 8, (4, 64, 64)) / 64
    stack[..., ::32] = 7 / 64

    def rows(count):
        x = (randn(count, 64) * 20).round() / 32
        x[:, 0], x[:, 1] = -4, 127 / 32
        return x, torch.randint(3, (count,))

    net = Net(lambda m, x, ids: (m.stack[ids] @ x[..., None])[..., 0], stack=stack)
    size = {0: Dim("rows", max=9)}
    case = Case(net, rows(5), more=[rows(9)], dynamic=[size, size], options={"quantize": "int4"})
    outcome = check(case, flow="lower")
    assert outcome.report.fired["quantized_product"] == 4
    assert len(outcome.buffer) < stack.numel() * 2


def test_grouped_rows_past_the_last_end_are_zero():
    import transformers.integrations.moe  # noqa: F401

    op = torch.ops.transformers.grouped_mm_fallback
    net = Net(lambda m, x, ends: op(x, m.stack, ends), stack=randn(3, 8, 4))
    first, *more = ((randn(6, 8), torch.tensor(ends).int()) for ends in ([1, 4, 6], [0, 2, 2]))
    assert check(Case(net, first, more=more), flow="lower").report.fired["experts"]


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, ids: torch.bmm(x.expand(2, -1, -1).transpose(0, 1), m.stack[ids]),
        lambda m, x, ids: torch.bmm(x[:, None], F.relu(m.stack * x.sum())[ids]),
    ],
    ids=["two rows each", "computed matrices"],
)
def test_near_misses(function):
    inputs = randn(4, 8), torch.tensor([0, 2, 2, 1])
    case = Case(Net(function, stack=randn(3, 8, 4)), inputs, delegates=None)
    assert not check(case).report.fired["experts"]
