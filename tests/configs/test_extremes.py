from xnnconfigs.configs import extremes
from xnnconfigs.testing import tests_for

test_cases = tests_for(extremes.extreme, extremes.adaptive_max_pool)
