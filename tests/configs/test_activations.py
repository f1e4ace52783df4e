from xnnconfigs.configs import activations
from xnnconfigs.testing import tests_for

test_cases = tests_for(
    activations.unary, activations.clamp, activations.activation, activations.spelled_gelu
)
