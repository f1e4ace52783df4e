"""LiteRT as a peer. Its converter pins another torch, so it runs in an environment of its own.

pip install litert-torch ai-edge-quantizer transformers torchvision
"""

import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch


def build(path: Path, name: str, form: str, python: str) -> dict[str, float]:
    """`form` is "float32", "dynamic" or "static". The shapes are fixed at the example's."""
    start = time.perf_counter()
    subprocess.run([python, "-m", __name__, path, name, form], check=True, capture_output=True)
    return {"file MB": path.stat().st_size / 1e6, "lowering s": time.perf_counter() - start}


def load(threads: int, path: Path) -> Callable[[Sequence[torch.Tensor]], torch.Tensor]:
    from ai_edge_litert.interpreter import Interpreter

    from xnnconfigs.runtime.timing import start_loading

    start_loading()
    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    slots = sorted(interpreter.get_input_details(), key=lambda slot: slot["name"])
    output = interpreter.get_output_details()[0]["index"]

    def run(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        for slot, x in zip(slots, inputs, strict=True):
            interpreter.set_tensor(slot["index"], x.numpy().astype(slot["dtype"], copy=False))
        interpreter.invoke()
        return torch.from_numpy(interpreter.get_tensor(output))

    return run


def _convert(path: str, name: str, form: str) -> None:
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    from benchmarks import models, vision

    model = (models.ENCODERS | vision.MODELS | vision.CAMERA)[name]("sdpa")
    floats = Path(path).with_name(f"{name}-litert.tflite")
    if form == "float32" or not floats.exists():
        litert_torch.convert(model.module, model.inputs).export(str(floats))
    if form == "float32":
        return
    peer, ranges = quantizer.Quantizer(str(floats)), None
    peer.load_quantization_recipe(
        recipe.static_wi8_ai8() if form == "static" else recipe.dynamic_wi8_afp32()
    )
    if form == "static":
        for end in ("INPUT", "OUTPUT"):  # They stay float, as ours do.
            peer.update_quantization_recipe(".*", end, algorithm_key="no_quantize")
        calls = [{"args_0": x.numpy()} for (x,) in vision.samples(model)]
        ranges = peer.calibrate({"serving_default": calls}, num_threads=1)
    Path(path).write_bytes(peer.quantize(ranges).quantized_model)


if __name__ == "__main__":
    _convert(*sys.argv[1:])
