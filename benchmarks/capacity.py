"""Whether a decode step of a small attention layer costs by what it can see.

An early step over a small cache races one over a cache 32 times as large. A window of 128 at
position 127 races the same at position 8,000.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.harness import Figures, Worker, arguments, built, load_pte, race, saved, show

SMALL, LARGE, WINDOW = 256, 8192, 128
KINDS = ("sdpa", "spelled", "int8", "layers", "window")


class Layer(torch.nn.Module):
    def __init__(self, kind: str, capacity: int) -> None:
        super().__init__()
        self.kind, self.capacity = kind, capacity
        self.project = torch.nn.Linear(512, 3 * 512)
        shape, dtype = (1, 8, capacity, 64), torch.int8 if kind == "int8" else torch.float32
        self.both = torch.nn.Buffer(torch.zeros(2, *shape))
        self.keys, self.values = (torch.nn.Buffer(torch.zeros(shape, dtype=dtype)) for _ in "kv")
        self.key_scales, self.value_scales = (
            torch.nn.Buffer(torch.zeros(*shape[:3], 1)) for _ in "kv"
        )

    def forward(self, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).view(1, -1, 24, 64).transpose(1, 2).chunk(3, 1)
        if self.kind == "int8":
            keys = _through_int8(self.keys, self.key_scales, at, k)
            values = _through_int8(self.values, self.value_scales, at, v)
        elif self.kind == "layers":
            keys, values = self.both[0].index_copy_(2, at, k), self.both[1].index_copy_(2, at, v)
        else:
            keys, values = self.keys.index_copy_(2, at, k), self.values.index_copy_(2, at, v)
        columns = torch.arange(self.capacity)
        mask = columns <= at[:, None]
        if self.kind == "window":
            mask &= columns > at[:, None] - WINDOW
        if self.kind == "spelled":
            return (q @ keys.mT / 8).masked_fill(~mask, -math.inf).softmax(-1) @ values
        return F.scaled_dot_product_attention(q, keys, values, mask)


def _through_int8(
    codes: torch.Tensor, scales: torch.Tensor, at: torch.Tensor, x: torch.Tensor
) -> torch.Tensor:
    scale = x.abs().amax(-1, keepdim=True) / 127
    codes.index_copy_(2, at, (x / scale).round().to(torch.int8))
    return codes.float() * scales.index_copy_(2, at, scale)


def step(position: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.ones(1, 1, 512), torch.tensor([position])


def _build(path: Path, engine: str, kind: str, capacity: int) -> Figures:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    import xnnconfigs

    program = torch.export.export(Layer(kind, capacity).requires_grad_(False), step(20))
    if engine == "ours":
        return saved(path, lambda: xnnconfigs.lower(program))
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return saved(path, edge.to_executorch)


def main() -> None:
    parser = arguments(__doc__, ["ours", "stock"])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    options, rows = parser.parse_args(), []
    for kind in options.kinds:
        sides = [(LARGE, 127), (LARGE, 8000)] if kind == "window" else [(SMALL, 20), (LARGE, 20)]
        for engine in options.engines:
            paths = {n: options.folder / f"capacity-{kind}-{n}-{engine}.pte" for n, _ in sides}
            for capacity, path in paths.items():
                built(path, engine in options.reuse, _build, engine, kind, capacity)
            if options.build_only:
                continue
            workers = {n: Worker(load_pte, options.threads, path) for n, path in paths.items()}
            entrants = {(n, at): (workers[n], step(at)) for n, at in sides}
            first, second = race(entrants, options.rounds).values()
            rows.append(
                {"cache": kind, "engine": engine, "ms": first * 1e3, "ratio": second / first}
            )
            for worker in workers.values():
                worker.close()
    show(rows)


if __name__ == "__main__":
    main()
