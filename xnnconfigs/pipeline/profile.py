"""Replaces a report's estimated costs by times from ETDump."""

import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.exir import EdgeProgramManager, ExecutorchProgramManager
from executorch.exir.delegate import executorch_call_delegate
from torch.export import ExportedProgram

from xnnconfigs import fx
from xnnconfigs.core.errors import LoweringError
from xnnconfigs.pipeline.write import temporary_files
from xnnconfigs.report.model import Leftover, Report, Stretch
from xnnconfigs.runtime.calls import Call, Files
from xnnconfigs.runtime.host import Host

_FIRST_HANDLE = 2**24
_RUNS = 4  # The first one is a warm-up.


def measure(
    report: Report,
    edge: EdgeProgramManager,
    finish: Callable[[], ExecutorchProgramManager],
    calls: Sequence[Call],
) -> None:
    """`finish` turns the lowered `edge` program into a program manager.

    There is one call for each method. What it does not run, such as a branch, then costs nothing.
    """
    records: dict[int, Leftover | Stretch] = {}
    for region in dict.fromkeys(stretch.region for stretch in report.stretches):
        stretches = [stretch for stretch in report.stretches if stretch.region == region]
        program = edge.exported_program(region or "forward")
        records |= _numbered(stretches, program, _FIRST_HANDLE + len(records))
    for record in records.values():
        record.cost_us = 0.0
    manager = finish()
    with temporary_files(manager) as files:
        for call in calls:
            _charge(records, _microseconds(files, call)[1:], manager.debug_handle_map[call.method])
    for stretch in report.stretches:
        if not stretch.delegated:
            stretch.cost_us = sum(leftover.cost_us for leftover in stretch.leftovers)
    report.measured = True


def _charge(
    records: dict[int, Leftover | Stretch],
    runs: list[dict[tuple[str, int], float]],
    handles: dict[int, Any],
) -> None:
    for key in {key for run in runs for key in run}:
        handle = handles.get(key[1])
        # A delegate call maps to the handles of all its nodes.
        candidates = handle if isinstance(handle, list) else [handle]
        if owner := next((records[h] for h in candidates if h in records), None):
            owner.cost_us += statistics.median(run.get(key, 0) for run in runs)


def _numbered(
    method: list[Stretch], program: ExportedProgram, first: int
) -> dict[int, Leftover | Stretch]:
    """Gives each leftover and delegate a debug handle of its own. Decomposed ops share theirs."""
    records: list[Leftover | Stretch] = [
        *(leftover for stretch in method for leftover in stretch.leftovers),
        *(stretch for stretch in method if stretch.delegated),
    ]
    numbered = dict(enumerate(records, first))
    waiting = defaultdict(list)  # Names repeat in branches.
    for handle, record in numbered.items():
        waiting[record.name if isinstance(record, Leftover) else record.nodes[0]].append(handle)
    for graph in fx.graphs(program):
        for node in graph.nodes:
            members = [node]
            if node.target is executorch_call_delegate:
                inner = getattr(graph.owning_module, node.args[0].target).original_module.graph
                members = [n for n in inner.nodes if n.op == "call_function"]
            if name := next((n.name for n in members if waiting[n.name]), None):
                handle = waiting[name].pop(0)
                for member in members:
                    member.meta["debug_handle"] = handle
    return numbered


def _microseconds(files: Files, call: Call) -> list[dict[tuple[str, int], float]]:
    """For each run, the time of each instruction."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "etdump")
        with Host(poisoned=False) as host:
            results = host.run(files.program, [call] * _RUNS, path, files.weights)
        for result in results:
            if result.error:
                raise LoweringError(f"cannot profile: {result.error}")
        if not path.exists():
            raise LoweringError(
                "cannot profile: this ExecuTorch was built without its event tracer"
            )
        dump = deserialize_from_etdump_flatcc(path.read_bytes())
    runs = []
    for run in dump.run_data:
        times: dict[tuple[str, int], float] = defaultdict(float)
        for event in filter(None, (entry.profile_event for entry in run.events or ())):
            if event.name in ("OPERATOR_CALL", "DELEGATE_CALL"):
                times[event.name, event.instruction_id] += (event.end_time - event.start_time) / 1e3
        if times:
            runs.append(times)
    return runs
