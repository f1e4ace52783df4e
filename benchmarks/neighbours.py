"""Whether quantizing MiniLM changes which sentence is nearest to which.

The sentences are the first lines of docstrings in Python's standard library.
"""

import argparse
import inspect
import os.path
import shutil
import statistics
import tempfile
from pathlib import Path

import torch
import transformers

import xnnconfigs
from benchmarks import models
from benchmarks.harness import load_pte, show


def _sentences() -> list[str]:
    functions = [
        function
        for module in (os.path, shutil, statistics, tempfile)
        for name, function in inspect.getmembers(module, inspect.isfunction)
        if function.__doc__ and not name.startswith("_")
    ]
    return sorted({inspect.cleandoc(f.__doc__ or "").splitlines()[0] for f in functions})


def _similarities(states: list[torch.Tensor]) -> torch.Tensor:
    embeddings = torch.nn.functional.normalize(torch.cat([each.mean(1) for each in states]))
    return (embeddings @ embeddings.T).fill_diagonal_(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quantize", default="int8", choices=["int8", "int4", "float16"])
    options, model = parser.parse_args(), models.minilm("sdpa")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.MINILM)
    tokens = [tokenizer(text, return_tensors="pt").input_ids for text in _sentences()]
    calls = [(ids, torch.ones_like(ids)) for ids in tokens]
    wanted = _similarities([model.module(*call) for call in calls])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "minilm.pte")
        path.write_bytes(xnnconfigs.lower(model.export(), quantize=options.quantize).buffer)
        run = load_pte(2, path)
        got = _similarities([torch.as_tensor(run(call)).clone() for call in calls])
    # How much less similar the neighbour that we find is, by the float model's measure.
    losses = wanted.amax(1) - wanted.gather(1, got.argmax(1, keepdim=True))[:, 0]
    row = {"sentences": len(calls), "same nearest": int((losses == 0).sum())}
    show([row | {"largest loss of similarity": f"{losses.max():.4f}"}])


if __name__ == "__main__":
    main()
