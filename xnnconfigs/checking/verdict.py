"""What a check found. Every flow ends in one of these."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from xnnconfigs.checking.accuracy.summary import Accuracy
from xnnconfigs.core.errors import CheckError, printable

NOT_TAKEN = "no call has run it, so it is not checked"


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_MEASURED = "not measured"


@dataclass(frozen=True)
class Check:
    """One call, and how it went."""

    label: str
    status: Literal["ok", "mismatch", "error", "crash", "skipped"]
    detail: str

    @property
    def holds(self) -> bool:
        return self.status in ("ok", "skipped")


@dataclass(frozen=True)
class Verdict:
    checks: list[Check] = field(default_factory=list)
    accuracy: Accuracy | None = None
    """With `quantize`, this is against the float model, and the checks against the quantized."""
    culprit: str | None = None
    """The config whose switching off cures the fault."""
    why_not_measured: str = ""

    @property
    def fault(self) -> Check | None:
        return next((check for check in self.checks if not check.holds), None)

    @property
    def outcome(self) -> Outcome:
        if self.fault or (self.accuracy and self.accuracy.is_over_limit):
            return Outcome.FAILED
        return Outcome.NOT_MEASURED if self.why_not_measured else Outcome.PASSED

    @property
    def lines(self) -> list[str]:
        right = sum(check.status == "ok" for check in self.checks)
        summary = f"passed: checked {right} call{'s' * (right != 1)} against eager PyTorch"
        if self.outcome is Outcome.NOT_MEASURED:
            summary = f"not measured: {self.why_not_measured}"
        elif self.outcome is Outcome.FAILED:
            summary = f"failed: {self._problem}"
        missed = [f"{c.label}: {c.detail}" for c in self.checks if c.detail == NOT_TAKEN]
        return [summary, *missed, *(self.accuracy.lines if self.accuracy else ())]

    def require(self) -> None:
        """Raises if it failed."""
        if self.outcome is Outcome.FAILED:
            raise CheckError(self._problem, bool(self.fault and self.fault.status == "crash"))

    @property
    def _problem(self) -> str:
        fault = self.fault
        if not fault:
            assert self.accuracy
            return self.accuracy.problem
        problem = "differs from eager PyTorch" if fault.status == "mismatch" else "does not run"
        message = f"The file {problem} on {fault.label}: {fault.detail}."
        if name := self.culprit:
            message += f" At fault is the config {name}; disable it (--disable {name})."
        return printable(message)
