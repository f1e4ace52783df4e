from xnnconfigs.configs import activations, gelu
from xnnconfigs.testing import tests_for

test_cases = tests_for(
    activations.unary, activations.clamp, activations.activation, gelu.spelled_gelu
)
