from xnnconfigs.configs import rope
from xnnconfigs.testing import tests_for

test_cases = tests_for(rope.rope)
