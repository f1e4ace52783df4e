from xnnconfigs.configs import products
from xnnconfigs.testing import tests_for

test_cases = tests_for(products.linear, products.matmul, products.flattened_linear)
