"""Random programs that are built from the patterns which the rewrites match, and then mutated.

XNNCONFIGS_MUTANTS=200 runs the long form.
"""

import copy
import itertools
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import xnnconfigs
from tests.trust.mutations import MUTATIONS, RESPELLINGS, edited
from xnnconfigs import configs
from xnnconfigs.checking.difference import QUANTIZED, difference
from xnnconfigs.compat.names import tree_leaves
from xnnconfigs.configs.attention.sdpa import attention
from xnnconfigs.configs.decompositions import sampling
from xnnconfigs.configs.fusions import gelu, rms_norm, rope
from xnnconfigs.core.config import Rewrite
from xnnconfigs.testing.collecting import cases_of
from xnnconfigs.testing.models import as_tuple

MUTANTS = int(os.environ.get("XNNCONFIGS_MUTANTS", 2))
REWRITES = [config for config in configs.xnnconfigs_configs() if isinstance(config, Rewrite)]
REWRITES.remove(sampling.noise)  # Its mutants return the draws themselves, which no two runs share.


def results(program, case):
    module = program.module(check_guards=False)
    for name, buffer in module.named_buffers():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, buffer.clone())
    calls = [as_tuple(inputs) for inputs in (case.inputs, *case.more)]
    with torch.no_grad():
        return [x.clone() for call in calls for x in tree_leaves(module(*copy.deepcopy(call)))]


def fires_rightly(config, case, program, wanted):
    options = {"enable": [config.name], **case.options}
    partitioner = xnnconfigs.ExtendedXnnpackPartitioner(**options)
    got = results(partitioner.prepare(program), case)
    is_quantized = any("quantize" in name for name in +partitioner.report.fired)
    assert not difference(got, wanted, QUANTIZED if is_quantized else None).problem, program
    return partitioner.report.fired[config.name]


@pytest.mark.parametrize("config", REWRITES, ids=lambda config: config.name)
def test_each_rewrite_fires_among_its_mutants_and_changes_no_result(config):
    cases, fired, tried = [case for case in cases_of(config) if not case.refused], 0, 0
    for seed, case in zip(range(20 * MUTANTS), itertools.cycle(cases), strict=False):
        try:
            program = edited(case, seed, MUTATIONS, rate=0.3 / (1 + seed % 4))
            wanted = results(program, case)
        except Exception:  # PyTorch rejects many mutants.
            continue
        fired, tried = fired + fires_rightly(config, case, program, wanted), tried + 1
        if fired and tried >= MUTANTS:
            return
    pytest.fail(f"{config.name} never fired")


@pytest.mark.parametrize(
    "config",
    [rms_norm.spelled_rms_norm, gelu.spelled_gelu, rope.rope, attention],
    ids=lambda config: config.name,
)
@settings(max_examples=6 * MUTANTS, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**20))
def test_a_fusion_fires_however_its_pattern_is_spelled(config, seed):
    cases = cases_of(config)
    case = cases[seed % len(cases)]
    program = edited(case, seed, RESPELLINGS, rate=0.6)
    assert fires_rightly(config, case, program, results(program, case)), program
