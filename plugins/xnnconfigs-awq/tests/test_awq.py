import xnnconfigs_awq

from xnnconfigs.testing import tests_for

test_cases = tests_for(xnnconfigs_awq)
