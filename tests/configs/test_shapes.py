from xnnconfigs.configs import shapes
from xnnconfigs.testing import tests_for

test_cases = tests_for(
    shapes.reshape,
    shapes.permute,
    shapes.slicing,
    shapes.concat,
    shapes.pad,
    shapes.expand,
    shapes.dynamic_expand,
    shapes.early_sizes,
)
