import xnnconfigs_detection

from xnnconfigs.testing import tests_for

test_cases = tests_for(xnnconfigs_detection)
