from xnnconfigs.configs import reordering
from xnnconfigs.testing import tests_for

test_cases = tests_for(reordering.flip, reordering.repeat)
