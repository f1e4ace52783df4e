"""How each engine builds and loads an encoder."""

import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from benchmarks import litert, mobile_peers
from benchmarks.harness import Figures, Run, Worker, built, load_pte, saved
from xnnconfigs.runtime.timing import start_loading

if TYPE_CHECKING:
    from benchmarks.models import Model

ENGINES = ("ours", "stock", "tuned", "litert", "onnxruntime", "ncnn", "mnn", "eager")
_SWITCHES = {"with": "enable", "without": "disable"}
Recipe = Callable[[str], "Model"]


def _ours(path: Path, recipe: Recipe, **options: Any) -> Figures:
    import xnnconfigs

    program, lower = recipe("sdpa").export(), xnnconfigs.lower
    return saved(path, lambda: lower(program, **options))


def _stock(path: Path, recipe: Recipe, tuned: bool = False) -> Figures:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils.configs import get_transform_passes
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.exir.passes.constant_prop_pass import constant_prop_pass

    program = recipe("eager" if tuned else "sdpa").export()

    def lower() -> Any:
        return to_edge_transform_and_lower(
            constant_prop_pass(program.run_decompositions({})) if tuned else program,
            transform_passes=get_transform_passes() if tuned else None,
            partitioner=[XnnpackPartitioner()],
            compile_config=EdgeCompileConfig(_check_ir_validity=False) if tuned else None,
        ).to_executorch()

    return saved(path, lower)


def _tuned(path: Path, recipe: Recipe) -> Figures:
    return _stock(path, recipe, tuned=True)


def _onnx(path: Path, recipe: Recipe) -> Figures:
    program = recipe("sdpa").export()
    start = time.perf_counter()
    torch.onnx.export(program, f=path, external_data=False, verbose=False)
    return {"file MB": path.stat().st_size / 1e6, "lowering s": time.perf_counter() - start}


def load_onnx(threads: int, path: Path) -> Run:
    import onnxruntime

    start_loading()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [i.name for i in session.get_inputs()]

    def run(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        feed = {name: x.numpy() for name, x in zip(names, inputs, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


LOADERS: dict[str, Callable[..., Run]] = {
    ".onnx": load_onnx,
    ".pte": load_pte,
    ".tflite": litert.load,
    ".ncnn": mobile_peers.load_ncnn,
    ".mnn": mobile_peers.load_mnn,
}


def _load_eager(threads: int, recipe: Recipe) -> Run:
    torch.set_num_threads(threads)
    start_loading()
    module = recipe("sdpa").module
    return torch.inference_mode()(lambda inputs: module(*inputs))


def build(engine: str, name: str, recipe: Recipe, options: Namespace) -> Figures:
    if engine == "eager":
        return {}
    if engine == "litert":
        path, reuse = file_of(engine, name, options), engine in options.reuse
        return dict(built(path, reuse, litert.build, name, "float32", options.litert_python))
    builders: dict[str, Any] = {
        "ours": _ours,
        "stock": _stock,
        "tuned": _tuned,
        "onnxruntime": _onnx,
    }
    builders |= dict.fromkeys(("ncnn", "mnn"), mobile_peers.build)
    switch, _, config = engine.partition("-")
    switched: dict[str, Any] = {_SWITCHES.get(switch, ""): [config]}
    builder = builders.get(engine) or partial(_ours, **switched)
    return dict(built(file_of(engine, name, options), engine in options.reuse, builder, recipe))


def start(engine: str, name: str, recipe: Recipe, options: Namespace) -> Worker:
    if engine == "eager":
        return Worker(_load_eager, options.threads, recipe)
    path = file_of(engine, name, options)
    return Worker(LOADERS[path.suffix], options.threads, path)


def file_of(engine: str, name: str, options: Namespace) -> Path:
    suffix = {"onnxruntime": "onnx", "litert": "tflite", "ncnn": "ncnn", "mnn": "mnn"}.get(
        engine, "pte"
    )
    return Path(options.folder, f"{name}-{engine}.{suffix}")
