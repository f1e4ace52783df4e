from xnnconfigs.configs import arithmetic
from xnnconfigs.testing import tests_for

test_cases = tests_for(
    arithmetic.arithmetic, arithmetic.power, arithmetic.extremum, arithmetic.cast
)
