from xnnconfigs.configs import convolution
from xnnconfigs.testing import tests_for

test_cases = tests_for(convolution.convolution)
