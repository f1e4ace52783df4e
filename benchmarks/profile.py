"""Where a .pte spends its time, by kind of XNNPACK node, from the runtime's own event tracer."""

import re
import statistics
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import show

_RUNS = 9
_KINDS = {
    "linears": "Fully Connected|Convolution",
    "attention matmuls": "Batch Matrix Multiply|Dynamic Fully Connected",
    "softmax": "Softmax",
    "copies": "Copy|Transpose|Slice|Concat|Constant Pad",
    "other nodes": "",
}


def _microseconds(run: Any) -> Counter[str]:
    """The tracer rounds each node down to a microsecond, so small nodes count as the rest."""
    times: Any = Counter(dict.fromkeys(_KINDS, 0.0))
    for event in filter(None, (entry.profile_event for entry in run.events)):
        spent = (event.end_time - event.start_time) / 1e3
        if name := event.delegate_debug_id_str:
            times[next(kind for kind, pattern in _KINDS.items() if re.match(pattern, name))] += (
                spent
            )
            times["set-up and fallback kernels"] -= spent
        elif event.name == "Method::execute":
            times["set-up and fallback kernels"] += spent
    return Counter(times)


def _shares(path: Path, inputs: Sequence[torch.Tensor]) -> dict[str, float]:
    from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc

    from xnnconfigs.runtime.calls import Call
    from xnnconfigs.runtime.host import Host

    with tempfile.TemporaryDirectory() as folder, Host(poisoned=False) as host:
        dump = Path(folder, "etdump")
        for result in host.run(path.read_bytes(), [Call(list(inputs))] * _RUNS, dump):
            if result.error:
                raise RuntimeError(result.error)
        runs = deserialize_from_etdump_flatcc(dump.read_bytes()).run_data[-_RUNS:]
    times = list(map(_microseconds, runs))
    medians = {kind: statistics.median(run[kind] for run in times) for kind in times[-1]}
    return {f"% {kind}": round(100 * t / sum(medians.values()), 1) for kind, t in medians.items()}


def show_profile(path: Path, steps: Mapping[str, Sequence[torch.Tensor]]) -> None:
    show([{path.stem: name, **_shares(path, inputs)} for name, inputs in steps.items()])
