from xnnconfigs.configs import reductions
from xnnconfigs.testing import tests_for

test_cases = tests_for(reductions.reduce, reductions.variance, reductions.softmax)
