"""Checks the tuning constants by instruction counts on an emulated Arm, with one thread.

Each row changes one constant, and gives its count over that with the default.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.harness import Figures, built, saved, show
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.counting import mean_count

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
    return hub.export(
        transformers.MistralForCausalLM(config),
        quantize="int4",
        capacity=_CAPACITY,
        draft="none",
        prefix_cache=False,
    )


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", default="dotprod")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="keep the built files")
    options, rows = parser.parse_args(), []
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, work in WORKS.items():
        default: dict[str, float] = {}
        for number, change in enumerate([{}, *work.changes]):
            path = options.folder / f"instructions-{name}-{number}.pte"
            built(path, options.reuse, _build, name, change)
            for label, calls in work.calls.items():
                count = mean_count(path, calls, options.cpu)
                ratio = count / default.setdefault(label, count)
                rows.append({"call": label, "change": change, "millions": count, "ratio": ratio})
    show(rows)


if __name__ == "__main__":
    main()
