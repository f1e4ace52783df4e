from xnnconfigs.configs import choices
from xnnconfigs.testing import tests_for

test_cases = tests_for(
    choices.settled_choices, choices.finite_where, choices.blend, choices.finite_comparisons
)
