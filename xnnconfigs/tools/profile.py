"""Replaces a report's estimated costs by times from ETDump."""

import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

from xnnconfigs.errors import LoweringError
from xnnconfigs.report.model import Report
from xnnconfigs.tools import child

_RUNS = 4  # The first one is a warm-up.


def measure(report: Report, manager: Any, inputs: list[Any]) -> None:
    runs = _microseconds(manager.buffer, inputs)[1:]
    handles = manager.debug_handle_map["forward"]
    owners: dict[Any, Any] = {n.debug_handle: n for n in report.leftovers}
    delegates = {h: s for s in report.stretches if s.delegated for h in s.debug_handles}
    records: list[Any] = [*report.stretches, *report.leftovers]
    for record in records:
        record.cost_us = 0.0
    for name, instruction in {key for run in runs for key in run}:
        handle = handles.get(instruction)
        if name == "DELEGATE_CALL":  # It maps to the handles of all its nodes.
            owner = next((delegates[h] for h in handle or () if h in delegates), None)
        else:
            owner = None if isinstance(handle, list) else owners.get(handle)
        if owner:
            owner.cost_us += statistics.median(run[name, instruction] for run in runs)
    for stretch in report.stretches:
        stretch.cost_us += sum(leftover.cost_us for leftover in stretch.leftovers)
    report.measured = True


def _microseconds(buffer: bytes, inputs: list[Any]) -> list[Any]:
    """For each run, the time of each instruction."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "etdump")
        for result in child.run(buffer, [inputs] * _RUNS, path):
            if result.error:
                raise LoweringError(f"cannot profile: {result.error}")
        if not path.exists():
            raise LoweringError(
                "cannot profile: this ExecuTorch was built without its event tracer"
            )
        dump = deserialize_from_etdump_flatcc(path.read_bytes())
    runs = []
    for run in dump.run_data:
        times: Any = Counter()
        for event in filter(None, (entry.profile_event for entry in run.events or ())):
            if event.name in ("OPERATOR_CALL", "DELEGATE_CALL"):
                times[event.name, event.instruction_id] += (event.end_time - event.start_time) / 1e3
        runs += [times] if times else []
    return runs
