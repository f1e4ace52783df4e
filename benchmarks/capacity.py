"""An early decode step of a small attention layer, over a small cache and one 32 times as large."""

from pathlib import Path

import torch

from benchmarks.harness import Figures, Worker, arguments, built, load_pte, race, saved, show

CAPACITIES = 256, 8192
STEP = torch.ones(1, 1, 512), torch.tensor([20])


class Layer(torch.nn.Module):
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.project = torch.nn.Linear(512, 3 * 512)
        self.keys, self.values = (torch.nn.Buffer(torch.zeros(1, 8, capacity, 64)) for _ in "kv")

    def forward(self, x: torch.Tensor, at: torch.Tensor) -> torch.Tensor:
        q, k, v = self.project(x).view(1, -1, 24, 64).transpose(1, 2).chunk(3, 1)
        keys, values = self.keys.index_copy_(2, at, k), self.values.index_copy_(2, at, v)
        mask = torch.arange(keys.shape[2]) <= at[:, None]
        return torch.nn.functional.scaled_dot_product_attention(q, keys, values, mask)


def _build(path: Path, engine: str, capacity: int) -> Figures:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    import xnnconfigs

    program = torch.export.export(Layer(capacity).requires_grad_(False), STEP)
    if engine == "ours":
        return saved(path, lambda: xnnconfigs.lower(program))
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
    return saved(path, edge.to_executorch)


def main() -> None:
    options = arguments(__doc__, ["ours", "stock"]).parse_args()
    paths = {
        (engine, capacity): options.folder / f"capacity-{capacity}-{engine}.pte"
        for engine in options.engines
        for capacity in CAPACITIES
    }
    for (engine, capacity), path in paths.items():
        built(path, engine in options.reuse, _build, engine, capacity)
    if options.build_only:
        return
    entrants = {key: (Worker(load_pte, options.threads, path), STEP) for key, path in paths.items()}
    seconds = race(entrants, options.rounds)
    show(
        [
            {"engine": e, "capacity": c, "ms": t * 1e3, "slowdown": t / seconds[e, CAPACITIES[0]]}
            for (e, c), t in seconds.items()
        ]
    )


if __name__ == "__main__":
    main()
