"""What each package in plugins/ gains on a model that uses its ops. Install them first."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import nn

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


def _activations() -> tuple[nn.Module, torch.Tensor]:
    """A Mish backbone in the style of YOLOv4's, with a per-pixel classifier."""
    widths = 3, 32, 64, 64, 128
    blocks = [
        nn.Sequential(nn.Conv2d(a, b, 3, 2 if a != b else 1, 1), nn.Mish())
        for a, b in pairwise(widths)
    ]
    return nn.Sequential(*blocks, nn.Conv2d(128, 21, 1), nn.LogSoftmax(1)), torch.randn(
        1, 3, 256, 256
    )


def _vision() -> tuple[nn.Module, torch.Tensor]:
    """A super-resolution network in the style of ESPCN."""
    layers = [
        nn.PixelUnshuffle(2),
        nn.Conv2d(12, 32, 3, 1, 1),
        nn.ReLU(),
        nn.Upsample(scale_factor=2),
    ]
    layers += [
        nn.Conv2d(32, 32, 3, 1, 1),
        nn.ReLU(),
        nn.Conv2d(32, 12, 3, 1, 1),
        nn.PixelShuffle(2),
    ]
    return nn.Sequential(*layers), torch.randn(1, 3, 192, 192)


class _Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.rand(1, channels, 1) + 0.5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * x).pow(2)


class _ResidualUnit(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def _snake() -> tuple[nn.Module, torch.Tensor]:
    """The last stage of a vocoder in the style of DAC, on a second of sound."""
    units = [
        _ResidualUnit(
            _Snake(32), nn.Conv1d(32, 32, 7, 1, 3 * d, d), _Snake(32), nn.Conv1d(32, 32, 1)
        )
        for d in (1, 3, 9)
    ]
    return nn.Sequential(*units), torch.randn(1, 32, 24000)


MODELS = {"activations": _activations, "snake": _snake, "vision": _vision}


def _model(name: str) -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    return MODELS[name]()


def _build(path: Path, name: str, engine: str) -> Figures:
    import xnnconfigs

    module, x = _model(name)
    registry = xnnconfigs.Registry(autoload=True, disable=[name] if engine == "without" else [])
    program = torch.export.export(module.eval(), (x,))
    return saved(path, lambda: xnnconfigs.lower(program, registry=registry))


def main() -> None:
    options, rows = arguments(__doc__, ["with", "without"]).parse_args(), []
    for name in MODELS:
        paths = {e: options.folder / f"{name}-{e}.pte" for e in options.engines}
        figures = {e: built(p, e in options.reuse, _build, name, e) for e, p in paths.items()}
        if options.build_only:
            continue
        module, x = _model(name)
        workers = {e: Worker(load_pte, options.threads, p) for e, p in paths.items()}
        seconds = race({e: (w, [x]) for e, w in workers.items()}, options.rounds)
        for engine, worker in workers.items():
            row = {"plugin": name, "engine": engine, "ms": seconds[engine] * 1e3}
            row["ratio"] = seconds[engine] / seconds[options.engines[0]]
            row["error"] = relative_error(worker.output, module(x).detach().numpy())
            rows.append(row | figures[engine])
    show(rows)


if __name__ == "__main__":
    main()
