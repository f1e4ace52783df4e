"""Checks the tuning constants by instruction counts on an emulated Arm, with one thread.

Each row changes one constant, and gives its count over that with the default. Counts do not see
the processor's caches. It needs a C compiler, and what `verify --cpu` needs.
"""

import argparse
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.harness import Figures, built, saved, show
from xnnconfigs.runtime import arm, toolchain
from xnnconfigs.runtime.calls import Call

_STEPS, _CAPACITY = 16, 2048


def _decoder(window: int | None = None) -> object:
    """One layer of SmolLM2-135M's shape in 4 bits."""
    import transformers

    from xnnconfigs import hub

    sizes = {"hidden_size": 576, "intermediate_size": 1536, "vocab_size": 64}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.MistralConfig(
        **sizes, **heads, num_hidden_layers=1, sliding_window=window
    )
    return hub.export(transformers.MistralForCausalLM(config), quantize="int4", capacity=_CAPACITY)


def _long_attention() -> object:
    import xnnconfigs
    from benchmarks.models import Call as Module

    module = Module(None, lambda _, x: F.scaled_dot_product_attention(x, x, x))
    return xnnconfigs.lower(torch.export.export(module, (torch.zeros(1, 1, 2600, 16),)))


def _decoding(start: int) -> list[Call]:
    return [Call([torch.tensor([[5]]), torch.tensor([start + n])]) for n in range(_STEPS + 1)]


@dataclass(frozen=True)
class Work:
    lower: Callable[[], object]
    calls: dict[str, list[Call]]  # The first call of each is not counted.
    changes: list[dict[str, float]]


WORKS = {
    "decoder": Work(
        _decoder,
        {"decode at 128": _decoding(128), "decode at 2,000": _decoding(2000)},
        [{"length_step": 1}, {"length_step": 64}, {"most_heads": 0}, {"most_merged_outputs": 0}],
    ),
    "window": Work(
        lambda: _decoder(window=1024),
        {"window of 1,024, at 2,000": _decoding(2000)},
        [{"widest_window": 0}],
    ),
    "encoder": Work(
        _long_attention,
        {"2,600 positions": [Call([torch.zeros(1, 1, 2600, 16)])] * 2},
        [{"tile_scores": 10**9}, {"tile_scores": 1, "least_tile_rows": 32}],
    ),
}


def _build(path: Path, work: str, change: dict[str, float]) -> Figures:
    from xnnconfigs.configs.attention.tuning import TUNING

    vars(TUNING).update(change)  # This process builds one file alone.
    torch.manual_seed(0)
    return saved(path, WORKS[work].lower)


def _counted(path: Path, calls: list[Call], cpu: str) -> float:
    totals = []
    for made in (calls[:1], calls):
        for result in arm.run(path.read_bytes(), made, cpu, cores=1):
            if result.error:
                raise RuntimeError(result.error)
        totals.append(int(Path(os.environ["COUNT_FILE"]).read_text()))
    return (totals[1] - totals[0]) / (len(calls) - 1)


def _install_counter(folder: Path) -> None:
    library, version = folder / "count.so", 1 if toolchain.qemu_version() < 9 else 2
    source = Path(__file__).with_name("count.c")
    flags = ["-O2", "-shared", "-fPIC", f"-DAPI_VERSION={version}"]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    os.environ.update(QEMU_PLUGIN=str(library), COUNT_FILE=str(folder / "count.txt"))


def show_counts(
    paths: Mapping[str, Path], steps: Mapping[str, Sequence[torch.Tensor]], cpu: str
) -> None:
    """For another benchmark: the instructions of one call of our file and of the baseline."""
    _install_counter(next(iter(paths.values())).parent.resolve())
    files = {name: path for name, path in paths.items() if name in ("ours", "hub", "baseline")}
    show(
        [
            {"millions of instructions": label}
            | {
                name: _counted(path, [Call(list(inputs))] * 2, cpu) / 1e6
                for name, path in files.items()
            }
            for label, inputs in steps.items()
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", default="dotprod")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="keep the built files")
    options, rows = parser.parse_args(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    _install_counter(options.folder.resolve())
    for name, work in WORKS.items():
        default: dict[str, float] = {}
        for number, change in enumerate([{}, *work.changes]):
            path = options.folder / f"instructions-{name}-{number}.pte"
            built(path, options.reuse, _build, name, change)
            for label, calls in work.calls.items():
                count = _counted(path, calls, options.cpu)
                ratio = count / default.setdefault(label, count)
                rows.append(
                    {"call": label, "change": change, "millions": count / 1e6, "ratio": ratio}
                )
    show(rows)


if __name__ == "__main__":
    main()
