"""Attention over a cache, alone: one program, lowered by us and with llama::custom_sdpa kept."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import (
    Figures,
    Worker,
    arguments,
    built,
    load_pte,
    race,
    relative_error,
    saved,
    show,
)


class Attention(torch.nn.Module):
    def __init__(self, kv_heads: int, width: int, capacity: int) -> None:
        super().__init__()
        self.keys = torch.nn.Buffer(torch.randn(1, capacity, kv_heads, width))
        self.values = torch.nn.Buffer(torch.randn(1, capacity, kv_heads, width))

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, at: torch.Tensor) -> Any:
        start = at.item()
        torch._check(start >= 0)
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        return torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)


def _step(heads: str, width: int, tokens: int, filled: int) -> list[torch.Tensor]:
    """Inputs after which `filled` positions hold data."""
    queries, keys = map(int, heads.split("/"))
    torch.manual_seed(0)
    parts = [torch.randn(1, tokens, count, width) for count in (queries, keys, keys)]
    return [*parts, torch.tensor([filled - tokens])]


def _build(path: Path, engine: str, heads: str, options: Namespace) -> Figures:
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    import xnnconfigs

    torch.manual_seed(0)
    module = Attention(int(heads.split("/")[1]), options.width, options.capacity)
    tokens = {1: torch.export.Dim("tokens", max=options.prefill)}
    example = tuple(_step(heads, options.width, 3, 3))
    program = torch.export.export(module, example, dynamic_shapes=(tokens, tokens, tokens, None))
    disable = ["llama_ops"] if engine == "custom-op" else []
    return saved(path, partial(xnnconfigs.lower, program, disable=disable))


def main() -> None:
    parser = arguments(__doc__, ["ours", "custom-op"])
    parser.add_argument("--heads", nargs="+", default=["9/3", "12/12", "32/8"], help="query/key")
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--capacity", type=int, default=2048)
    parser.add_argument("--prefill", type=int, default=128, help="new tokens in a prefill step")
    parser.add_argument("--filled", type=int, nargs="+", default=[512, 2000])
    options = parser.parse_args()

    rows, first = [], options.engines[0]
    for heads in options.heads:
        workers = {}
        for engine in options.engines:
            path = options.folder / f"attention-{heads.replace('/', '-')}-{engine}.pte"
            built(path, engine in options.reuse, _build, engine, heads, options)
            workers[engine] = Worker(load_pte, options.threads, path)
        for tokens in () if options.build_only else (options.prefill, 1):
            for filled in options.filled:
                inputs = _step(heads, options.width, tokens, filled)
                seconds = race({e: (w, inputs) for e, w in workers.items()}, options.rounds)
                row: dict[str, Any] = {"heads": heads, "new tokens": tokens, "filled": filled}
                row |= {f"{e} ms": seconds[e] * 1e3 for e in workers}
                for engine in options.engines[1:]:
                    row[f"{engine} / {first}"] = seconds[engine] / seconds[first]
                    row["error"] = relative_error(workers[engine].output, workers[first].output)
                rows.append(row)
        for worker in workers.values():
            worker.close()
    show(rows)


if __name__ == "__main__":
    main()
