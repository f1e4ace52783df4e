"""Records the inputs that a method's calls bring to each of its regions."""

from typing import Any

from xnnconfigs.analysis.evaluation import Evaluator, Snapshot
from xnnconfigs.core import routine
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.split import spread
from xnnconfigs.quantization.calibration.samples import Calls

_MOST_ROUNDS = 32  # Of one call, so that a long loop does not fill the memory.


def region_calls(method: Snapshot, calls: Calls) -> dict[str, Calls]:
    """A region in a loop gets several calls for each, and one in a branch may get none."""
    linked, state = method.linked, dict[str, Any]()
    assert linked
    evaluators = {
        name: Evaluator(region.as_the_runtime_returns, state=state)
        for name, region in linked.regions.items()
    }
    found: dict[str, Calls] = {name: [] for name in evaluators}
    latest: dict[str, Calls] = {}

    def run_region(name: str, inputs: list[Any]) -> list[Any]:
        latest.setdefault(name, []).append(inputs)
        return evaluators[name].call(inputs)

    for call in calls:
        try:
            routine.run(linked.name, call, linked.routines, run_region)
        except (RuntimeError, IndexError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(f"eager PyTorch rejects a calibration sample: {reason}") from error
        for name in list(latest):
            found[name] += spread(latest.pop(name), _MOST_ROUNDS)
    return found
