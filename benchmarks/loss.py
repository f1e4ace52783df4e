"""KL divergence against file size: our settings, and llama.cpp's quantizers with an imatrix.

It needs the gguf package, and llama-imatrix and llama-quantize (conda-forge's llama.cpp). Our
files run on the runtime. llama.cpp's weights are dequantized and run in eager PyTorch, on the same
text. Its imatrix is made from other pages of Python's documentation.
"""

import argparse
import subprocess
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from benchmarks import llama_cpp
from benchmarks.harness import Figures, built, load_pte, show

OURS: dict[str, dict[str, Any]] = {
    "int4-73MB": {"quantize": "int4", "max_size": "73MB"},
    "int4": {"quantize": "int4"},
    "int4-92MB": {"quantize": "int4", "max_size": "92MB"},
    "int8": {"quantize": "int8"},
}
THEIRS = ("Q4_0", "IQ4_NL", "Q4_K_M", "Q8_0")
_SCORED, _SEEN = "execmodel", ("objects", "try", "calls", "import", "exceptions", "assignment")
_TOKENS = 384


def _export(path: Path, name: str, options: dict[str, Any]) -> Figures:
    from xnnconfigs import hub

    path.write_bytes(hub.export(name, **options).buffer)
    return {}


def _quantized_by_llama_cpp(model: Any, tokenizer: Any, folder: Path) -> dict[str, Path]:
    whole, text, imatrix = (folder / f"loss{end}" for end in ("-f16.gguf", ".txt", ".imatrix"))
    llama_cpp.build(whole, model, "F16", tokenizer)
    text.write_text(" ".join(" ".join(topics[name] for name in _SEEN).split()), "utf-8")
    commands: list[list[Any]] = [["llama-imatrix", "-m", whole, "-f", text, "-o", imatrix]]
    paths = {kind: folder / f"loss-{kind}.gguf" for kind in THEIRS}
    commands += [["llama-quantize", "--imatrix", imatrix, whole, paths[k], k] for k in THEIRS]
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)
    return paths


def _row(setting: str, path: Path, got: torch.Tensor, wanted: torch.Tensor) -> dict[str, Any]:
    gaps = wanted.log_softmax(-1) - got.log_softmax(-1)
    return {
        "by": "llama.cpp" if path.suffix == ".gguf" else "xnnconfigs",
        "setting": setting,
        "MB": path.stat().st_size / 1e6,
        "KL": float((wanted.softmax(-1) * gaps).sum(-1).mean()),
        "top-1 %": 100 * float((got.argmax(-1) == wanted.argmax(-1)).float().mean()),
    }


def _plot(path: Path, rows: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for maker in ("xnnconfigs", "llama.cpp"):
        own = [row for row in rows if row["by"] == maker]
        axes.plot([row["MB"] for row in own], [row["KL"] for row in own], marker="o", label=maker)
    for row in rows:
        axes.annotate(
            row["setting"], (row["MB"], row["KL"]), (4, 4), textcoords="offset points", size=7
        )
    axes.set(xlabel="file size in MB", ylabel="KL from the float model", yscale="log")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--reuse", action="store_true", help="keep our built files")
    parser.add_argument("--settings", nargs="+", choices=OURS, default=list(OURS))
    options, rows = parser.parse_args(), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": " ".join(topics[_SCORED].split())}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[:, :_TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    wanted = model(ids).logits[0]
    for setting in options.settings:
        path = options.folder / f"loss-{setting}.pte"
        built(path, options.reuse, _export, options.model, OURS[setting])
        run = load_pte(2, path)
        steps = ([ids[:, at : at + 1].clone(), torch.tensor([at])] for at in range(ids.shape[1]))
        got = torch.stack([run(step).flatten().clone() for step in steps])
        rows.append(_row(setting, path, got, wanted))
    for kind, path in _quantized_by_llama_cpp(model, tokenizer, options.folder).items():
        llama_cpp.load_weights(model, path)
        rows.append(_row(kind, path, model(ids).logits[0], wanted))
    show(rows)
    _plot(options.folder / "loss.png", rows)


if __name__ == "__main__":
    main()
