from xnnconfigs.configs import unmerging
from xnnconfigs.testing import tests_for

test_cases = tests_for(unmerging.unmerged_axes)
