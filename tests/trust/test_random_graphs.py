"""XNNCONFIGS_GRAPHS=2000 runs the long form."""

import os

import pytest

from tests.trust.graphs import random_case
from xnnconfigs.testing import check

PER_PROGRAM = 8
FLOWS = ("lower", "lower", "transform_and_lower", "prepared", "lower")


@pytest.mark.parametrize("seed", range(int(os.environ.get("XNNCONFIGS_GRAPHS", 40)) // PER_PROGRAM))
@pytest.mark.slow
def test_random_graphs_match_eager(seed):
    outcome = check(random_case(seed, PER_PROGRAM), flow=FLOWS[seed % len(FLOWS)])
    assert outcome.report.delegates
