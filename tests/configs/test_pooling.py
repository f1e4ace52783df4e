from xnnconfigs.configs import pooling
from xnnconfigs.testing import tests_for

test_cases = tests_for(pooling.pooling, pooling.bilinear_resize)
