from xnnconfigs.configs import cost
from xnnconfigs.testing import tests_for

test_cases = tests_for(cost.cost_rule)
