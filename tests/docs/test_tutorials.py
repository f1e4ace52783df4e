"""The commands of the tutorials run as they stand, and the Kotlin of all pages compiles."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.helpers import runner
from tests.hub import models

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"
KOTLIN = "kotlin-compiler@2.4.20"


def blocks(page, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", (DOCS / page).read_text())


def follow(page, cli):
    """Runs each command in the current folder, and returns what ours have printed."""
    printed = {}
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        if program == "xnnconfigs":
            code, printed[arguments[0]], errors = cli(*arguments)
            assert code == 0, errors
        else:
            path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
            subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": path})
    return printed


def test_from_a_module_to_a_file(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gestures.py").write_text(blocks("tutorial-module.md", "python")[0])
    printed = follow("tutorial-module.md", cli)
    assert blocks("tutorial-module.md", "text")[0] in printed["inspect"]
    assert "tiled_attention" in printed["explain"] and "peak memory" in printed["bench"]
    readings = torch.rand(300, 6) - 0.2
    (got,) = runner(Path("gestures.pte").read_bytes())(readings)
    wanted = torch.export.load("gestures.pt2").module()(readings)
    assert (got - wanted).abs().max() < 0.05 * wanted.abs().max()


def test_from_a_name_to_a_chat(cli, tmp_path, monkeypatch):
    """A tiny model in a folder of that name stands in for the download."""
    monkeypatch.chdir(tmp_path)
    tokenizer, sizes = models.tokenizer(), models.TEXT | {"initializer_range": 0.02}
    tokenizer.chat_template = "{% for m in messages %}Q{{ m.content }}{% endfor %}A"
    for part in (transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)), tokenizer):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        part.save_pretrained("SmolLM2-135M-Instruct")  # `verify` seeks a local model by this name.
    printed = follow("tutorial-chat.md", cli)
    assert (
        "KL" in printed["export"] and "peak memory" in printed["export"] and printed["run"].strip()
    )
    assert printed["verify"].count("float model:") == 2 and "decode, tokens/s" in printed["bench"]
    assert all(map(os.path.exists, ["chat.manifest.json", "tokenizer.json", "chat_template.jinja"]))


@pytest.mark.skipif(
    not (shutil.which("java") and shutil.which("npm")), reason="it needs Java and npm"
)
def test_the_kotlin_compiles(tmp_path):
    code = [block for page in sorted(DOCS.glob("*.md")) for block in blocks(page, "kotlin")]
    for number, block in enumerate(code):
        (tmp_path / f"Block{number}.kt").write_text(block)
    archive = subprocess.check_output(["npm", "pack", "--silent", KOTLIN], cwd=tmp_path, text=True)
    shutil.unpack_archive(tmp_path / archive.strip(), tmp_path)
    sources = [*HERE.glob("*.kt"), *tmp_path.glob("*.kt")]
    subprocess.run(
        ["bash", tmp_path / "package/bin/kotlinc", *sources, "-d", tmp_path / "out"], check=True
    )
    assert {"Chat", "Gestures"} <= {path.stem for path in (tmp_path / "out").glob("*.class")}
