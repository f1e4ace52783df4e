from xnnconfigs.configs import doubles
from xnnconfigs.testing import tests_for

test_cases = tests_for(doubles.exact_numbers)
