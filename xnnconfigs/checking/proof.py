"""Lets a lowering prove its own file."""

import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from executorch.exir import ExecutorchProgramManager

from xnnconfigs.checking.checker import Check, Checker, Files, Trial, Verdict
from xnnconfigs.checking.culprit import culprit_of
from xnnconfigs.compat.segments import weight_files
from xnnconfigs.core.errors import CheckError, LoweringWarning, warn
from xnnconfigs.core.text import printable
from xnnconfigs.lowering.job import Job
from xnnconfigs.lowering.partitioner import ExtendedXnnpackPartitioner
from xnnconfigs.lowering.pipeline import Lowered, Pipeline


@contextmanager
def temporary_files(manager: ExecutorchProgramManager) -> Iterator[Files]:
    with tempfile.TemporaryDirectory() as folder:
        files = Files(Path(folder, "model.pte"))
        with files.program.open("wb") as file:
            manager.write_to_file(file)
        for write in weight_files(manager).values():
            files = replace(files, weights=Path(folder, "weights.ptd"))
            with Path(folder, "weights.ptd").open("wb") as file:
                write(file)
        yield files


def judged(checker: Checker, lowered: Lowered, trials: Sequence[Trial]) -> Verdict:
    with temporary_files(lowered.manager) as files:
        return checker.verdict(lowered.job, files, trials)


def config_at_fault(
    pipeline: Pipeline, job: Job, checker: Checker, trials: Sequence[Trial]
) -> str | None:
    def cures(off: list[str]) -> bool:
        pipeline.progress(f"lowering and running with {len(off)} configs off")
        quiet = replace(pipeline, options=job.options.without(off), progress=lambda step: None)
        quiet = replace(quiet, partitioner=ExtendedXnnpackPartitioner(), generate_etrecord=False)
        try:
            with warnings.catch_warnings(action="ignore", category=LoweringWarning):
                checks = judged(checker, quiet.run(), trials).checks
        except Exception:  # Some programs do not lower at all without a config.
            return False
        return all(check.status == "ok" for check in checks)

    return culprit_of(job, cures)


def require_right(
    verdict: Verdict,
    job: Job,
    find_culprit: Callable[[], str | None],
    progress: Callable[[str], object],
) -> None:
    """Raises for a wrong or a ruined file, and warns of one that could not be run."""
    if fault := verdict.fault:
        raise CheckError(_described(fault, find_culprit()), crashed=fault.status == "crash")
    if unchecked := next((check for check in verdict.checks if check.status == "skipped"), None):
        warn(f"Could not check the file: {unchecked.detail}.")
    if verdict.accuracy and verdict.accuracy.is_ruined:
        raise CheckError(verdict.accuracy.with_blame(job.plan, progress).verdict)


def _described(fault: Check, culprit: str | None) -> str:
    problem = "differs from eager PyTorch" if fault.status == "mismatch" else "does not run"
    message = f"The file {problem} on {fault.label}: {fault.detail}."
    if culprit:
        message += f" At fault is the config {culprit}; disable it (--disable {culprit})."
    return printable(message)
