"""The commands for any .pte."""

import json
from pathlib import Path
from typing import Annotated

from rich.filesize import decimal
from typer import Argument, Option

from xnnconfigs.core.files import require_pte
from xnnconfigs.runtime.toolchain import CPUS
from xnnconfigs.tools import files
from xnnconfigs.tools.arguments import (
    Json,
    WeightsOfFile,
)
from xnnconfigs.tools.console import (
    Exit,
    fail,
    print_json,
    print_lines,
    quiet_transformers,
    working,
)


def bench(
    models: Annotated[
        list[Path],
        Argument(metavar="MODEL.pte...", help="Files from any partitioner.", readable=False),
    ],
    threads: Annotated[
        int | None, Option(min=1, help="The runtime's threads. By default it chooses.")
    ] = None,
    rounds: Annotated[int, Option(min=1, help="How many turns each file is timed.")] = 5,
    method: Annotated[
        str | None, Option(help="The method to time. By default it is the main one.")
    ] = None,
    inputs: Annotated[
        Path | None,
        Option(metavar="FILE", help="A torch.save of one call's inputs, or a sound to transcribe."),
    ] = None,
    weights: WeightsOfFile = None,
    cpu: Annotated[
        str | None,
        Option(metavar="|".join(CPUS), help="Also count instructions on this emulated Arm."),
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Fail if the peak is over this, such as 300MB.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time files, and measure their peak memory."""
    with working() as say:
        for model in models:
            require_pte(model)
        quiet_transformers()
        from xnnconfigs.quantization.config import bytes_of
        from xnnconfigs.runtime import toolchain
        from xnnconfigs.tools.bench import measure, table
        from xnnconfigs.tools.workloads import BenchOptions, workload_of

        limit = None if max_memory is None else bytes_of(max_memory, "--max-memory")
        if cpu:
            toolchain.ready(cpu)
        works = [
            workload_of(model, BenchOptions(weights, method, inputs, rounds)) for model in models
        ]
        found = measure(works, threads, rounds, cpu, say)
    if as_json:
        print_json(threads=threads, cpu=cpu, files=list(map(vars, found)))
    else:
        print_lines(table(found))
    if over := next((each for each in found if limit and each.peak_bytes > limit), None):
        problem = (
            f"{over.file} peaks at {decimal(over.peak_bytes)}, and --max-memory is {max_memory}"
        )
        fail(problem, Exit.CHECK_FAILED)


def inspect(
    model: Annotated[Path, Argument(metavar="MODEL.pte", readable=False)],
    nodes: Annotated[
        bool, Option("--nodes", help="Also list each delegate's XNNPACK nodes.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Say what a file is for, what its methods take, and which kernels an app must link."""
    with working():
        from xnnconfigs.runtime import pte, signature

        contents = files.read_pte(model, pte.contents)
    described, delegates, needs = contents.description, contents.delegates, contents.needs
    manifest, methods = described.manifest, described.methods
    if as_json:
        print_json(
            manifest=manifest and manifest.to_dict(),
            methods=signature.to_dict(methods),
            delegates=list(map(vars, delegates)),
            **vars(needs),
        )
        return
    lines = [
        *(manifest.lines if manifest else ()),
        *(f"method {n}{methods[n]}" for n in sorted(methods)),
    ]
    constants = (
        f"{name}={json.dumps(x[0] if len(x) == 1 else x)}"
        for name, x in sorted(described.constants.items())
    )
    lines += [f"constants: {', '.join(constants)}"] * bool(described.constants)
    count = sum(len((each.graph or {}).get("xnodes", ())) for each in delegates)
    counted = f"{len(delegates)} delegate{'s' * (len(delegates) != 1)} with {count} XNNPACK nodes"
    lines.append(counted + "; --nodes lists them" * (not nodes) if delegates else "no delegates")
    for delegate in delegates if nodes else ():
        lines += ["", *pte.listing(delegate)]
    print_lines(
        [
            *lines,
            *[""] * nodes,
            f"kernels to link: EXECUTORCH_SELECT_OPS_LIST={','.join(needs.kernels)}",
        ]
    )
