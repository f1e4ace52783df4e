"""XNNCONFIGS_REWRITES=20000 and XNNCONFIGS_PROGRAMS=2000 run the long forms."""

import os

import pytest
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter

from tests.helpers import workspace
from tests.trust import extremes, snippets
from tests.trust.programs import random_case
from xnnconfigs.analysis.program_state import stored
from xnnconfigs.core.config import Rewrite
from xnnconfigs.pipeline.prepare.run import RewriteLog, apply
from xnnconfigs.pipeline.prepare.settings import RewriteSettings
from xnnconfigs.testing import check
from xnnconfigs.testing.models import fresh

PER_PROGRAM = 25
FLOWS = ("lower", "transform_and_lower", "lower", "prepared")


def seeds(variable, default):
    return range(int(os.environ.get(variable, default)) // PER_PROGRAM)


def outputs(space, calls):
    """Runs the graph as it now is, eagerly, and carries its state from call to call."""
    specs = [space.specs[node] for node in space.graph.find_nodes(op="placeholder")]
    lifted = [spec.target for spec in specs if spec.kind != InputKind.USER_INPUT]
    held = {name: stored(space.program, name).clone() for name in lifted}
    returned = []
    for call in calls:
        results = Interpreter(space.program.graph_module).run(*held.values(), *call)
        for spec, result in zip(space.program.graph_signature.output_specs, results, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                returned.append(result)
            else:
                held[spec.target] = result
    return returned


@pytest.mark.parametrize("makers", [snippets.MAKERS, extremes.MAKERS], ids=["all", "extremes"])
@pytest.mark.parametrize("seed", seeds("XNNCONFIGS_REWRITES", 100))
def test_each_rewrite_alone_changes_no_result(seed, makers):
    case = random_case(seed, PER_PROGRAM, makers)
    calls, shapes = [case.inputs, *case.more], case.dynamic and (tuple(case.dynamic),)
    space = workspace(torch.export.export(fresh(case.model), case.inputs, dynamic_shapes=shapes))
    wanted, tally = outputs(space, calls), RewriteLog()
    for config in space.selection.active(Rewrite):
        apply(config, space, RewriteSettings(), tally)
        if tally.fired[config.name]:
            got = outputs(space, calls)
            torch.testing.assert_close(
                got,
                wanted,
                rtol=1e-5,
                atol=1e-5,
                equal_nan=True,
                msg=lambda text, c=config: f"{c}: {text}",
            )
    assert +tally.fired


@pytest.mark.parametrize("seed", seeds("XNNCONFIGS_PROGRAMS", 75))
@pytest.mark.filterwarnings("error::xnnconfigs.errors.LoweringWarning")
def test_random_programs_match_eager_on_the_runtime(seed):
    outcome = check(random_case(10_000 + seed, PER_PROGRAM), flow=FLOWS[seed % len(FLOWS)])
    assert outcome.report.delegates


@pytest.mark.parametrize("seed", seeds("XNNCONFIGS_PROGRAMS", 25))
def test_extreme_values_match_eager_on_the_runtime(seed):
    outcome = check(random_case(20_000 + seed, 12, extremes.MAKERS), flow=FLOWS[seed % len(FLOWS)])
    assert outcome.report.delegates
