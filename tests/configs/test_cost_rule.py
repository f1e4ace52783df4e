import torch

from tests.helpers import configs_in
from xnnconfigs.testing import Case, check, tests_for

test_cases = tests_for(*configs_in("cost_rule"))


def test_a_large_transpose_gets_a_delegate_of_its_own():
    check(Case(lambda x: x.mT.contiguous(), torch.randn(128, 128), nodes={"StaticTranspose": 1}))
