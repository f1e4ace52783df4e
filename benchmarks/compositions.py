"""Whether each composed op pays: a small network with its config, and with the fallback kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from benchmarks import engines
from benchmarks.harness import arguments, race, show
from benchmarks.models import Call, Model

Op = Callable[[torch.Tensor], torch.Tensor]
_SHUFFLE = torch.arange(32).view(4, 8).T.flatten()


def _between_convolutions(op: Op, attention: str, is_dynamic: bool = False) -> Model:
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 8, 1)])
    sizes = ({2: Dim("height", min=8, max=128), 3: Dim("width", min=8, max=128)},)
    module = Call(layers, lambda m, x: m[1](op(m[0](x))))
    return Model(module, (torch.randn(1, 8, 64, 64),), (sizes,) if is_dynamic else None)


def _mel(size: int, attention: str) -> Model:
    def run(bank: nn.Module, x: torch.Tensor) -> torch.Tensor:
        spectrum = torch.stft(
            x, size, size // 4, window=torch.hann_window(size), return_complex=True
        )
        return bank(spectrum.abs().square().mT)

    torch.manual_seed(0)
    return Model(Call(nn.Linear(size // 2 + 1, 80), run), (torch.randn(1, 80_000),))


@dataclass(frozen=True)
class Trial:
    config: str
    recipe: engines.Recipe


def _trial(config: str, op: Op, is_dynamic: bool = False) -> Trial:
    return Trial(config, partial(_between_convolutions, op, is_dynamic=is_dynamic))


TRIALS = {
    "reflect": _trial("fixed_moves", lambda x: F.pad(x, (3, 3, 3, 3), "reflect")),
    "roll": _trial("fixed_moves", lambda x: x.roll((3, 3), (2, 3))),
    "shuffle": _trial("fixed_indices", lambda x: x.index_select(1, _SHUFFLE)),
    "flip": _trial("flip", lambda x: x.flip(1, 3)),
    "repeat": _trial("repeat", lambda x: x.repeat(1, 1, 2, 2)),
    "unfold": _trial("unfold", lambda x: x.unfold(3, 4, 2).sum(-1)),
    "min": _trial("extreme", lambda x: x * x.min(1, True)[0]),
    "std": _trial("variance", lambda x: x / x.std((2, 3), keepdim=True)),
    "bicubic": _trial("vision.bicubic", partial(F.interpolate, scale_factor=2, mode="bicubic")),
    "nearest": _trial("vision.upsample_nearest", partial(F.interpolate, scale_factor=2), True),
    "stft-400": Trial("stft", partial(_mel, 400)),
    "stft-512": Trial("stft", partial(_mel, 512)),
}


def _recipe(name: str, attention: str) -> Model:
    """A name can go to another process, and a lambda cannot."""
    return TRIALS[name].recipe(attention)


def main() -> None:
    parser = arguments(__doc__, ["ours"])
    parser.add_argument("--ops", nargs="+", choices=TRIALS, default=list(TRIALS))
    options, rows = parser.parse_args(), []
    for name in options.ops:
        sides, recipe = ["ours", f"without-{TRIALS[name].config}"], partial(_recipe, name)
        options.reuse += sides if options.reuse else []
        for side in sides:
            engines.build(side, name, recipe, options)
        if options.build_only:
            continue
        workers = [engines.start(side, name, recipe, options) for side in sides]
        entrants = {worker: (worker, recipe("sdpa").inputs) for worker in workers}
        ours, without = race(entrants, options.rounds).values()
        rows.append({"op": name, "ms": ours * 1e3, "without": without / ours})
        for worker in workers:
            worker.close()
    show(rows)


if __name__ == "__main__":
    main()
