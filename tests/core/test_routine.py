import pytest
import torch

from xnnconfigs.core import routine
from xnnconfigs.core.routine import Branch, Loop, Routine, Scan, Slot, StepBlock, call

pytestmark = pytest.mark.unit


REGIONS = {
    "is_odd": lambda n: [n % 2 == 1],
    "is_over_1": lambda n: [n > 1],
    "tripled": lambda n: [3 * n + 1],
    "halved": lambda n: [n // 2],
    "added": lambda total, row: [total + row, total],
}


def collatz():
    first, n, after = Slot(), Slot(), Slot()
    tests = [call(name, n, outputs=1) for name in ("is_over_1", "is_odd", "tripled", "halved")]
    goes_on, is_odd, up, down = (StepBlock([each], each.outputs) for each in tests)
    body = StepBlock([*is_odd.steps, Branch(is_odd.results[0], up, down, [after])], [after])
    return {"collatz": Routine([first], StepBlock([Loop([first], [n], goes_on, body)], [n]))}


def test_a_loop_runs_the_branch_that_each_round_takes():
    seen = []

    def region(name, inputs):
        seen.extend(inputs if name == "is_over_1" else ())
        return REGIONS[name](*inputs)

    assert routine.run("collatz", [6], collatz(), region) == [1]
    assert seen == [6, 3, 10, 5, 16, 8, 4, 2, 1]
    assert routine.regions_of("collatz", collatz()) == ["is_over_1", "is_odd", "tripled", "halved"]


def test_a_scan_carries_its_first_results_and_stacks_the_others():
    zero, rows, total, row, totals = (Slot() for _ in range(5))
    step = call("added", total, row, outputs=2)
    scan = Scan([zero], [total], [rows], [row], StepBlock([step], step.outputs), [totals])
    routines = {"sums": Routine([zero, rows], StepBlock([scan], [total, totals]))}
    inputs = [torch.tensor(0), torch.arange(1, 5)]
    found = routine.run("sums", inputs, routines, lambda name, x: REGIONS[name](*x))
    assert [each.tolist() for each in found] == [10, [0, 1, 3, 6]]
