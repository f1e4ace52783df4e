"""ncnn and MNN as peers, in float32. Both convert from an ONNX file with fixed sizes."""

import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import Figures, Run
from xnnconfigs.runtime.timing import start_loading

# MNN's Python converter installs a telemetry package, so this calls the native module under it.
_MNN_CONVERTER = "import sys, _tools; _tools.mnnconvert(sys.argv)"


def build(path: Path, recipe: Any) -> Figures:
    model, onnx = recipe("eager"), path.with_suffix(".onnx").resolve()
    start = time.perf_counter()
    torch.onnx.export(model.module, model.inputs, onnx, external_data=False, verbose=False)
    command: list[str | Path]
    if path.suffix == ".mnn":
        command = [sys.executable, "-c", _MNN_CONVERTER, "-f", "ONNX", "--modelFile", onnx]
        command += ["--MNNModel", path]
    else:
        import pnnx

        command = [pnnx.EXEC_PATH, onnx, "fp16=0", f"ncnnbin={path}"]
        command += [f"ncnnparam={path.with_suffix('.param')}"]
    done = subprocess.run(command, check=True, capture_output=True, text=True)
    if not path.exists():
        raise RuntimeError(f"{path.name} was not converted: {done.stdout[-200:]}")
    return {"file MB": path.stat().st_size / 1e6, "lowering s": time.perf_counter() - start}


def load_ncnn(threads: int, path: Path) -> Run:
    import ncnn

    start_loading()
    net = ncnn.Net()
    net.opt.num_threads = threads
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_bf16_storage = False
    net.load_param(str(path.with_suffix(".param")))
    net.load_model(str(path))

    def run(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        with net.create_extractor() as extractor:
            for number, x in enumerate(inputs):
                extractor.input(f"in{number}", ncnn.Mat(x[0].numpy()).clone())
            return torch.tensor(extractor.extract("out0")[1].numpy())[None]

    return run


def load_mnn(threads: int, path: Path) -> Run:
    import _mnncengine as mnn

    start_loading()
    interpreter = mnn.Interpreter(str(path))
    session = interpreter.createSession({"numThread": threads, "precision": "high"})
    slots = list(interpreter.getSessionInputAll(session).values())

    def on_host(x: torch.Tensor) -> Any:
        kind = mnn.Halide_Type_Float if x.is_floating_point() else mnn.Halide_Type_Int
        data = x if x.is_floating_point() else x.int()
        return mnn.Tensor(tuple(x.shape), kind, data.numpy(), mnn.Tensor_DimensionType_Caffe)

    def run(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        for slot, x in zip(slots, inputs, strict=True):
            slot.copyFrom(on_host(x))
        interpreter.runSession(session)
        output = interpreter.getSessionOutput(session)
        result = on_host(torch.empty(output.getShape()))
        output.copyToHostTensor(result)
        return torch.tensor(result.getNumpyData())

    return run
