from tests.helpers import configs_in
from xnnconfigs.testing import tests_for

test_cases = tests_for(*configs_in("quantized"))
