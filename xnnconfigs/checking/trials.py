"""The calls with which an exported program's file is checked, and eager's results for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch.export import ExportedProgram

from xnnconfigs.analysis import inputs
from xnnconfigs.checking.checker import Check, Trial
from xnnconfigs.checking.eager import Eager
from xnnconfigs.checking.walk import Effort, walk
from xnnconfigs.core.errors import InputError
from xnnconfigs.lowering.job import Job
from xnnconfigs.runtime.calls import Call

_REJECTIONS = (RuntimeError, IndexError, AssertionError, ValueError)


@dataclass
class Trials:
    """They run in the order in which they are added, on one loaded file."""

    job: Job
    programs: Mapping[str, ExportedProgram]
    shares_state: bool = True
    accepted: list[Trial] = field(default_factory=list)
    skipped: list[Check] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._eager = Eager(self.job.originals, self.shares_state)

    def add_samples(self) -> None:
        """Those that calibration did not see. A stateful program needs the earlier ones first."""
        for method in self.job.plan.methods:
            is_stateful = bool(method.float_model.updated)
            earlier = method.calls if is_stateful or not method.held_out else []
            first = len(method.calls) - len(earlier) + 1
            for number, call in enumerate([*earlier, *method.held_out], first):
                is_measured = number > len(method.calls) or not method.held_out
                self._add(str(method.name), f"sample {number}", call, is_measured)

    def add_walk(self, given: Mapping[str, Sequence[list[Any]]], effort: Effort) -> None:
        """Each method's example and `given` calls, and then those that are made up from them."""
        measures = not any(trial.is_measured for trial in self.accepted)
        samples: dict[str, list[Any]] = {}
        for method, program in self.programs.items():
            calls = {f"your inputs {n}": call for n, call in enumerate(given.get(method, ()), 1)}
            if (example := inputs.example(program)) is not None:
                calls = {"example inputs": example} | calls
            for label, call in calls.items():
                self._add(method, label, call, measures and method not in samples)
                samples.setdefault(method, call)
        for each in self.job.plan.methods:
            if each.calls:
                samples.setdefault(str(each.name), each.calls[0])
        for method, sample in samples.items():
            program, snapshot = self.programs[method], self.job.originals[method]
            for label, call in walk(program, snapshot, sample, self.job.thresholds, effort):
                self._add(method, label, call, is_made_up=True)

    def _add(
        self,
        method: str,
        label: str,
        leaves: list[Any],
        is_measured: bool = False,
        is_made_up: bool = False,
    ) -> None:
        label = f"{method}: {label}" if len(self.programs) > 1 else label
        call = Call(inputs.laid_out(self.programs[method], leaves), method)
        try:
            wanted = self._eager.call(call, may_fail=True)
        except _REJECTIONS as error:
            reason = " ".join(str(error).split())[:200]
            if not is_made_up:
                raise InputError(f"eager PyTorch rejects {label}: {reason}") from error
            self.skipped.append(
                Check(label, "skipped", f"eager rejects the made-up inputs: {reason}")
            )
        else:
            self.accepted.append(Trial(label, call, wanted, is_measured=is_measured))
