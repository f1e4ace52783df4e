import torch
import xnnconfigs_snake

import xnnconfigs
from xnnconfigs.testing import Case, check, tests_for

test_cases = tests_for(xnnconfigs_snake)
REGISTRY = xnnconfigs.Registry([xnnconfigs_snake], autoload=False)


def test_snake_beta_is_a_near_miss():
    a, beta = torch.rand(2, 4, 1) + 0.5
    case = Case(lambda x: x + torch.sin(x * a) ** 2 / beta, torch.randn(2, 4, 9))
    assert "near miss: snake.fusion: it divides by" in str(check(case, registry=REGISTRY).report)


def test_the_op_runs_as_its_definition_when_its_lowering_is_off():
    case = Case(xnnconfigs_snake.snake, (torch.randn(3, 4), torch.rand(4) + 0.5))
    assert not check(case, registry=REGISTRY, disable=["snake.op"]).report.fired["snake.op"]
