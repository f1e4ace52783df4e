import pytest
import torch
from torch import randn
from torch.export import Dim

from xnnconfigs.testing import Case, check


@pytest.mark.parametrize("flow", ["transform_and_lower", "prepared", "to_backend"])
def test_scalars_are_static_in_every_flow(flow):
    def step(x):
        half = torch.scalar_tensor(0.5)
        scaled = torch.ops.aten.mul.Scalar(x * half, 3) - half
        return (
            scaled
            + torch.full((4,), 2.0) * torch.full_like(x, 3)
            + torch.scalar_tensor(2, dtype=torch.int64).float()
        )

    assert not check(Case(step, randn(3, 4)), flow=flow).report.leftovers


@pytest.mark.parametrize("flow", ["transform_and_lower", "to_backend"])
def test_a_scalar_that_wraps_a_size_follows_it(flow):
    def step(x):
        return x / x.shape[0] + torch.full((4,), x.shape[0], dtype=torch.float32)

    case = Case(
        step, randn(3, 4), more=[randn(7, 4)], dynamic={0: Dim("rows", max=9)}, may_stay=None
    )
    check(case, flow=flow)
