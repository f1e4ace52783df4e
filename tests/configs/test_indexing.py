from xnnconfigs.configs import indexing, precomputing
from xnnconfigs.testing import tests_for

test_cases = tests_for(indexing.fixed_moves, indexing.fixed_indices, precomputing.index_folding)
