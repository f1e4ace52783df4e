import xnnconfigs_scatter

from xnnconfigs.testing import tests_for

test_cases = tests_for(xnnconfigs_scatter)
