"""Builds the language models' files that the loss, decoder and chat benchmarks share.

llama.cpp's files need the gguf package, and llama-imatrix and llama-quantize from conda-forge's
llama.cpp. Their importance matrix is made from pages of Python's documentation.
"""

import subprocess
from argparse import Namespace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from benchmarks import llama_cpp
from benchmarks.harness import Figures, built

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, dict[str, Any]] = {
    "int4": {"quantize": "int4"},
    "int4-73MB": {"quantize": "int4", "max_size": "73MB"},
    "int4-92MB": {"quantize": "int4", "max_size": "92MB"},
    "int8": {"quantize": "int8"},
    "int4-half-cache": {"quantize": "int4", "enable": ["half_cache"]},
    "int4-plain": {"quantize": "int4", "draft": "none", "prefix_cache": False},
    "int4-draft": {"quantize": "int4", "draft": SMALL},
}
FORMATS_OF_LLAMA_CPP = ("Q4_0", "IQ4_NL", "Q4_K_M", "Q8_0")
_PAGES = ("objects", "try", "calls", "import", "exceptions", "assignment")


def file_of(name: str, setting: str, options: Namespace) -> Path:
    """Returns the file for one of our settings or llama.cpp's formats, and builds it if need be."""
    is_ours = setting in SETTINGS
    path = Path(options.folder, f"{Path(name).name}-{setting}.{'pte' if is_ours else 'gguf'}")
    built(path, setting in options.reuse, _export if is_ours else _quantize, name, setting)
    return path


def _export(path: Path, name: str, setting: str) -> Figures:
    from xnnconfigs import hub

    hub.export(name, path, **SETTINGS[setting])
    return {"file MB": path.stat().st_size / 1e6}


def _quantize(path: Path, name: str, kind: str) -> Figures:
    import transformers

    whole, text, matrix = (
        path.with_name(f"{Path(name).name}{end}") for end in ("-f16.gguf", ".txt", ".imatrix")
    )
    commands: list[list[Any]] = [["llama-quantize", "--imatrix", matrix, whole, path, kind]]
    if not matrix.exists():
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        llama_cpp.write_float16(whole, model, transformers.AutoTokenizer.from_pretrained(name))
        text.write_text(" ".join(" ".join(topics[page] for page in _PAGES).split()), "utf-8")
        commands.insert(0, ["llama-imatrix", "-m", whole, "-f", text, "-o", matrix])
    for command in commands:
        subprocess.run(command, check=True, capture_output=True)
    return {"file MB": path.stat().st_size / 1e6}
