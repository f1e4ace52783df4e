"""The calls with which an exported program's file is checked, and eager's results for them."""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from xnnconfigs.analysis import inputs
from xnnconfigs.analysis.control_flow import WHILE_LOOP, bodies_of, nested_in, parts_of
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.checking.accuracy.summary import EXAMPLE, Basis
from xnnconfigs.checking.eager import Eager
from xnnconfigs.checking.inputs.walk import Effort, walk
from xnnconfigs.checking.trial import Trial
from xnnconfigs.checking.verdict import NOT_TAKEN, Check
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.split import Split
from xnnconfigs.quantization.calibration.samples import Sample
from xnnconfigs.runtime.calls import Call

_SLOWEST = 100  # How many times as long as eager the fallback kernels may take.
_REJECTIONS = (RuntimeError, IndexError, AssertionError, ValueError)


@dataclass
class TrialBuilder:
    """They run in the order in which they are added, on one loaded file."""

    programs: Mapping[str, ExportedProgram]
    exported: Mapping[str, Snapshot]
    is_quantized: bool
    shares_state: bool = True
    accepted: list[Trial] = field(default_factory=list)
    skipped: list[Check] = field(default_factory=list)
    basis: Basis = EXAMPLE

    def __post_init__(self) -> None:
        self._eager = Eager(self.exported, self.shares_state)
        self._models: dict[str, list[Any]] = {}  # For each method, a call to make others from.

    def add_samples(self, method: str, split: Split[Sample]) -> None:
        """Adds those that calibration did not see. A stateful program needs the others first."""
        measured = split.held_out or split.calibration
        is_stateful = self.exported[method].is_stateful
        if measured:
            self._models[method] = measured[0].inputs
            has_calibrated = self.basis.has_calibrated or not split.held_out
            self.basis = Basis(split.source, has_calibrated=has_calibrated)
        for sample in split.calibration if is_stateful and split.held_out else ():
            self._add(method, f"sample {sample.number}", sample.inputs)
        for sample in measured:
            self._add(method, f"sample {sample.number}", sample.inputs, is_measured=True)

    def add_calls(self, given: Mapping[str, Sequence[list[Any]]]) -> None:
        """Each method's example and `given` calls. They stand in for samples, if there are none."""
        measures = not self._models
        if measures and any(given.values()):
            self.basis = Basis("your inputs")
        for method, program in self.programs.items():
            calls = {f"your inputs {n}": call for n, call in enumerate(given.get(method, ()), 1)}
            if (example := inputs.example(program)) is not None:
                calls = {"example inputs": example} | calls
            for label, call in calls.items():
                counts = measures and (call is not example or self.basis is EXAMPLE)
                self._add(method, label, call, counts)
            if calls:
                self._models[method] = next(iter(calls.values()))

    def add_walk(self, thresholds: Collection[int], effort: Effort) -> None:
        """Calls that are made up from the earlier ones."""
        for method, model in self._models.items():
            program, snapshot = self.programs[method], self.exported[method]
            for label, call in walk(program, snapshot, model, thresholds, effort):
                self._add(method, label, call, is_made_up=True)
        if len(self.programs) > 1 and any(each.updated for each in self.exported.values()):
            for method, model in self._models.items():  # It may read what a later one wrote.
                self._add(method, "after the other methods", model, is_made_up=True)

    def note_branches_not_taken(self) -> None:
        """Lists each branch and each loop's body that no call has run as a skipped check."""
        for method in self.exported:
            entered = self._eager.bodies_run(method)
            for node, owner in self._control_flow(method):
                bodies = zip(bodies_of(node, owner), parts_of(node), strict=True)
                missed = [part for body, part in bodies if body not in entered]
                self.skipped += [Check(part, "skipped", NOT_TAKEN) for part in missed]

    def _add(
        self,
        method: str,
        label: str,
        leaves: list[Any],
        is_measured: bool = False,
        is_made_up: bool = False,
    ) -> None:
        label = f"{method}: {label}" if len(self.programs) > 1 else label
        if self.is_quantized and any(x.isnan().any() for x in _tensors(leaves)):
            self.skipped.append(Check(label, "skipped", "the inputs hold NaN, which 8 bits cannot"))
            return
        call = Call(inputs.laid_out(self.programs[method], leaves), method)
        start = time.perf_counter()
        try:
            wanted = self._eager.call(call, is_accepted=False)
        except _REJECTIONS as error:
            reason = " ".join(str(error).split())[:200]
            if not is_made_up:
                raise InputError(f"eager PyTorch rejects {label}: {reason}") from error
            self.skipped.append(
                Check(label, "skipped", f"eager rejects the made-up inputs: {reason}")
            )
            return
        is_spoiled = self.is_quantized and _is_spoiled(leaves, wanted)
        if is_spoiled and is_measured and self.basis is not EXAMPLE:
            raise InputError(f"the float model gives NaN for {label}, so leave that one out")
        if is_spoiled and not self.exported[method].updated:
            self.skipped.append(Check(label, "skipped", "the float model gives NaN for it"))
        else:
            has_loops = any(node.target is WHILE_LOOP for node, _ in self._control_flow(method))
            patience = _SLOWEST * (time.perf_counter() - start) if has_loops else None
            self.accepted.append(Trial(label, call, wanted, True, is_measured, patience=patience))

    def _control_flow(self, method: str) -> list[tuple[Node, GraphModule]]:
        return nested_in(self.exported[method].graph, self.exported[method].owner)


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in values if isinstance(x, torch.Tensor) and x.numel()]


def _is_spoiled(given: Sequence[Any], wanted: Sequence[Any]) -> bool:
    """Finite inputs may give some NaN on purpose."""
    is_finite = all(x.isfinite().all() for x in _tensors(given))
    return any(x.isnan().all() if is_finite else x.isnan().any() for x in _tensors(wanted))
