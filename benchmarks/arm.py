"""Our instructions over stock's on an emulated Arm, for each model in each dtype.

Emulation is slow, so the models get small inputs. In int8, CNNs are static and the others dynamic.
Stock's files are quantized by XNNPACKQuantizer or torchao.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

import xnnconfigs
from benchmarks import models, quantized, vision
from benchmarks.harness import Figures, built, saved, show
from benchmarks.models import Model
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.counting import mean_count

RECIPES = models.ENCODERS | vision.MODELS
DTYPES = ("float32", "float16", "int8", "int4")
_STATIC = (*quantized.STATIC, "unet")
_SIDES = {"dinov2": 56, "convnext": 64, "swin": 64, "unet": 48, "detector": 128}
_SIDE, _TOKENS, _FRAMES, _SAMPLES = 96, 16, 100, 2000
_CONFORMER_LAYERS = 4  # Stock takes minutes to lower all 16.


def small(name: str, dtype: str) -> Model:
    model = RECIPES[name]("sdpa")
    side = _SIDES.get(name, _SIDE)
    if name == "whisper":
        encoder: Any = model.module.model
        encoder.config.max_source_positions = _FRAMES // 2
        rows = encoder.embed_positions.weight[: _FRAMES // 2].clone()
        encoder.embed_positions = torch.nn.Embedding.from_pretrained(rows)
    if name == "conformer":
        layers: Any = model.module.get_submodule("model.wav2vec2_conformer.encoder.layers")
        del layers[_CONFORMER_LAYERS:]
    length = {"whisper": _FRAMES, "conformer": _SAMPLES}.get(name, _TOKENS)
    inputs = [x[..., :side, :side] if x.dim() == 4 else x[..., :length] for x in model.inputs]
    if dtype == "float16":
        model.module.half()
        inputs = [x.half() if x.is_floating_point() else x for x in inputs]
    return Model(model.module, tuple(x.clone() for x in inputs))


def _build(path: Path, name: str, dtype: str, engine: str) -> Figures:
    model, is_static = small(name, dtype), dtype == "int8" and name in _STATIC
    torch.save(model.inputs, path.with_suffix(".pt"))
    if engine == "ours":
        options: dict[str, Any] = {"quantize": dtype, "max_loss": 1e9} if "int" in dtype else {}
        options |= {"calibration": vision.samples(model)} if is_static else {}
        return saved(path, partial(xnnconfigs.lower, model.export(), **options))
    if is_static:
        program = quantized.calibrated(model)
    else:
        program = quantized.with_torchao(model, dtype) if "int" in dtype else model.export()
    return saved(path, partial(quantized.by_stock, program))


def _count(name: str, dtype: str, engine: str, options: argparse.Namespace) -> list[float]:
    """For each processor. NaN if stock cannot lower the model, or its file does not run."""
    path = options.folder / f"arm-{name}-{dtype}-{engine}.pte"
    try:
        built(path, engine in options.reuse, _build, name, dtype, engine)
        calls = [Call(list(torch.load(path.with_suffix(".pt"))))] * 2
        return [mean_count(path, calls, cpu) for cpu in options.cpus]
    except Exception as error:
        if engine == "ours":
            raise
        print(f"stock fails on {name} in {dtype}: {str(error).strip()[:200]}")
        return [torch.nan] * len(options.cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--cpus", nargs="+", default=["dotprod", "i8mm"])
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--reuse", nargs="*", default=[], metavar="ENGINE")
    options = parser.parse_args()
    for name in options.models:
        rows = []
        for dtype in options.dtypes:
            ours, stock = (_count(name, dtype, engine, options) for engine in ("ours", "stock"))
            rows += [
                {name: dtype, "cpu": cpu, "millions": own, "stock": other, "ratio": own / other}
                for cpu, own, other in zip(options.cpus, ours, stock, strict=True)
            ]
        show(rows)


if __name__ == "__main__":
    main()
