"""Models in int8, through xnnconfigs, stock, LiteRT and ONNX Runtime.

"ours" is `quantize="int8"`: dynamic for the transformers, and calibrated and static for the CNNs.
"torchao" and "stock" lower the model that torchao gives, by quantize_ or by XNNPACKQuantizer.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from benchmarks import engines, litert
from benchmarks.harness import Figures, Worker, arguments, built, race, saved, show
from benchmarks.profile import show_profile

if TYPE_CHECKING:
    from benchmarks.models import Model

ENGINES = ("ours", "float32", "torchao", "stock", "litert", "onnxruntime")
DYNAMIC = ("minilm", "whisper", "dinov2")
STATIC = ("efficientnet", "mobilenet", "resnet18", "detector")


def _model(name: str, attention: str = "sdpa") -> "Model":
    from benchmarks import models, vision  # Here, so that workers do not load transformers.

    return (models.ENCODERS | vision.CAMERA)[name](attention)


def with_torchao(model: "Model", dtype: str = "int8") -> torch.export.ExportedProgram:
    """ "int4" has groups of 32."""
    from torchao import quantization as ao

    def fits(module: torch.nn.Module, name: str) -> bool:
        step = 1 if dtype == "int8" else 32
        return isinstance(module, torch.nn.Linear) and module.in_features % step == 0

    form = getattr(torch, dtype), ao.PerAxis(0) if dtype == "int8" else ao.PerGroup(32)
    ao.quantize_(model.module, ao.Int8DynamicActivationIntxWeightConfig(*form), fits)
    return model.export()


def by_stock(program: torch.export.ExportedProgram) -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    config = EdgeCompileConfig(_check_ir_validity=False)
    partitioners = [XnnpackPartitioner()]
    return to_edge_transform_and_lower(program, None, partitioners, None, config).to_executorch()


def calibrated(model: "Model") -> torch.export.ExportedProgram:
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    from benchmarks import vision

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    observed = prepare_pt2e(model.export().module(), xnnpack.XNNPACKQuantizer().set_global(config))
    for sample in vision.samples(model):
        observed(*sample)
    return torch.export.export(convert_pt2e(observed), model.inputs)


def _build_pte(path: Path, name: str, engine: str) -> Figures:

    import xnnconfigs
    from benchmarks import vision

    model, lower = _model(name), xnnconfigs.lower
    if engine == "float32":
        return saved(path, partial(lower, model.export()))
    if engine == "ours":
        samples = None if name in DYNAMIC else vision.samples(model)
        # A CNN with random weights is chaotic, and no peer guards its accuracy.
        return saved(
            path, partial(lower, model.export(), quantize="int8", calibration=samples, max_loss=1e9)
        )
    program = with_torchao(model) if name in DYNAMIC else calibrated(model)
    return saved(path, partial(by_stock if engine == "stock" else lower, program))


def _build_onnx(path: Path, name: str, variant: str) -> Figures:
    """The transformer optimizer, then the quantizer."""
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model = _model(name, variant)
    config: Any = model.module.get_submodule("model").config
    program, start = model.export(), time.perf_counter()
    torch.onnx.export(program, f=path, external_data=False, verbose=False)
    kind = {"minilm": "bert", "whisper": "bart", "dinov2": "vit"}[name]
    sizes = {"num_heads": config.num_attention_heads, "hidden_size": config.hidden_size}
    optimize_model(str(path), kind, opt_level=0, **sizes).save_model_to_file(str(path))
    quantize_dynamic(
        path,
        path,
        op_types_to_quantize=["MatMul", "Attention", "Gather"],  # Its int8 convolution is slower.
        weight_type=QuantType.QInt8,
        per_channel=True,
        reduce_range=True,  # Without VNNI, its 8-bit products saturate.
        extra_options={"DefaultTensorType": 1},
    )
    return {"file MB": path.stat().st_size / 1e6, "lowering s": time.perf_counter() - start}


def _cosine(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first.ravel().astype(float), second.ravel().astype(float)
    return float(first @ second / np.linalg.norm(first) / np.linalg.norm(second))


def compare(name: str, options: argparse.Namespace) -> dict[str, float]:
    """Prints one model's table and returns each engine's time relative to ours."""
    paths: dict[str, Path] = {}
    figures: dict[str, Figures] = {}

    def add(label: str, suffix: str, build: Callable[..., Figures], *given: str) -> None:
        paths[label] = options.folder / f"{name}-int8-{label}.{suffix}"
        reuse = label.partition("-")[0] in options.reuse
        figures[label] = built(paths[label], reuse, build, name, *given)

    for engine in options.engines:
        if engine == "onnxruntime" and name in DYNAMIC:
            for variant in ("sdpa", "eager"):  # Its optimizer knows some spellings better.
                add(f"onnxruntime-{variant}", "onnx", _build_onnx, variant)
        elif engine == "litert":
            form = "dynamic" if name in DYNAMIC else "static"
            add(engine, "tflite", litert.build, form, options.litert_python)
        elif engine != "onnxruntime":
            add(engine, "pte", _build_pte, engine)
    if options.build_only:
        return {}
    if options.baseline:
        engine = "ours" if name in DYNAMIC else "torchao"
        paths["baseline"], figures["baseline"] = options.baseline / f"{name}-int8-{engine}.pte", {}
    model = _model(name)
    wanted = model.module(*model.inputs).numpy()
    workers = {e: Worker(engines.LOADERS[p.suffix], options.threads, p) for e, p in paths.items()}
    seconds = race({e: (worker, model.inputs) for e, worker in workers.items()}, options.rounds)
    ratios = {e: seconds[e] / seconds["ours"] for e in workers}
    rows = [
        {name: e, "ms": seconds[e] * 1e3, "time / ours": ratios[e]}
        | {"cosine": f"{_cosine(worker.output, wanted):.4f}", **figures[e]}
        for e, worker in workers.items()
    ]
    show(rows)
    for worker in workers.values():
        worker.close()
    if options.instructions:
        from benchmarks.counting import show_counts

        show_counts(paths, {name: model.inputs}, options.instructions)
    if options.profile:
        show_profile(paths["ours"], {"forward": model.inputs})
    if variants := [ratios.pop(e) for e in workers if e.startswith("onnxruntime")]:
        ratios["onnxruntime"] = min(variants)
    return ratios


def main() -> None:
    parser = arguments(__doc__, ENGINES, has_baseline=True)
    parser.add_argument("--models", nargs="+", choices=DYNAMIC + STATIC, default=DYNAMIC + STATIC)
    parser.add_argument("--profile", action="store_true", help="also ours by kind of node")
    options = parser.parse_args()
    ratios = {name: compare(name, options) for name in options.models}
    dynamic = [ratios[name] for name in ratios if name in DYNAMIC]
    for engine in dynamic[0] if dynamic else ():
        mean = statistics.geometric_mean(each[engine] for each in dynamic)
        print(f"{engine} / ours, geometric mean of the transformers: {mean:.2f}")


if __name__ == "__main__":
    main()
