"""The best case of each form of decode attention, as its time over that of a prompt's form.

Each has one token and fixed sizes, and reads a cache that is cold and already in its own layout.
All take the same number of inputs, and the time of a call that does nothing is taken off.
"""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, randn

from benchmarks.harness import arguments, load_pte, show

_WIDTH, _BLOCK, _COLD_BYTES = 64, 128, 1e8
_SHAPES = [(*heads, length) for heads in ((9, 3), (32, 32)) for length in (128, 2048)]


def _by_head(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def form(q: Tensor, mask: Tensor, *cache: Tensor) -> Tensor:
        heads = zip(q.chunk(len(cache) // 2), cache[::2], cache[1::2], strict=True)
        return torch.cat([attend(*head, mask) for head in heads])

    return form


def _blocked(q: Tensor, mask: Tensor, k: Tensor, v: Tensor, *unused: Tensor) -> Tensor:
    """The cache is [blocks, heads, rows, head_dim], so its filled part is contiguous."""
    scores = (q.view(k.shape[1], -1, _WIDTH) @ k.mT).permute(1, 2, 0, 3).flatten(2)
    weights = (scores + mask).softmax(-1).unflatten(-1, (-1, _BLOCK)).permute(2, 0, 1, 3)
    return (weights @ v).sum(0)


def _elementwise(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return (((k * q[:, None]).sum(-1) + mask).softmax(-1)[..., None] * v).sum(1)


_FORMS: dict[str, Callable[..., Tensor]] = {
    "nothing": lambda q, *rest: q * 2,
    "keys on the right": _by_head(lambda q, k, v, mask: (q @ k.T + mask).softmax(-1) @ v),
    "blocked": _blocked,
    "keys on the left": _by_head(lambda q, k, v, mask: ((k @ q.T).T + mask).softmax(-1) @ v),
    "elementwise": _by_head(_elementwise),
}


class _Form(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, *inputs: Tensor) -> Tensor:
        return _FORMS[self.name](*inputs)


def _inputs(name: str, queries: int, keys: int, length: int) -> tuple[Tensor, ...]:
    shapes: list[tuple[int, ...]] = [(length, _WIDTH)] * (2 * keys)
    if name == "blocked":
        shapes = [(length // _BLOCK, keys, _BLOCK, _WIDTH)] * 2 + [(1, 1)] * (2 * keys - 2)
    return randn(queries, _WIDTH), randn(length), *map(randn, shapes)


def _build(path: Path, name: str, inputs: tuple[Tensor, ...]) -> None:
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    import xnnconfigs

    in_place = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False)
    )
    program = torch.export.export(_Form(name), inputs)
    lowered = xnnconfigs.lower(program, disable=["attention"], backend_config=in_place)
    path.write_bytes(lowered.buffer)


def main() -> None:
    options = arguments(__doc__, ["ours"]).parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for queries, keys, length in _SHAPES:
        layers = max(int(_COLD_BYTES / (8 * keys * length * _WIDTH)), 3)
        inputs = {n: [_inputs(n, queries, keys, length) for _ in range(layers)] for n in _FORMS}
        paths = {n: options.folder / f"form-{n}-{keys}-{length}.pte" for n in _FORMS}
        for name, path in paths.items():
            if "ours" not in options.reuse:
                _build(path, name, inputs[name][0])
        runs = {name: load_pte(options.threads, path) for name, path in paths.items()}
        times: dict[str, list[float]] = {name: [] for name in _FORMS}
        for name in [*_FORMS] * (0 if options.build_only else options.rounds):
            start = time.perf_counter()
            for layer in inputs[name]:
                runs[name](layer)
            times[name].append(time.perf_counter() - start)
        if not options.build_only:
            net = {name: median(times[name]) - median(times["nothing"]) for name in _FORMS}
            ratios = {name: net[name] / net["keys on the right"] for name in list(_FORMS)[2:]}
            rows.append({"heads": f"{queries} / {keys}", "positions": length, **ratios})
    show(rows)


if __name__ == "__main__":
    main()
