"""Lets ExecuTorch's own LLM runner answer from a file, as it would on a phone."""

import json
import subprocess
import sys
from pathlib import Path

from xnnconfigs.core.errors import CheckError, printable
from xnnconfigs.hub.task import Question
from xnnconfigs.runtime.calls import Files

# In a process of its own, since it prints and brings kernels.
_SCRIPT = """
import json, os, sys
replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
import executorch.runtime
try:
    from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
except (ImportError, RuntimeError):  # Some wheels lack it.
    print("null", file=replies, flush=True)
    os._exit(0)
given, pieces = json.load(sys.stdin), []
settings = GenerationConfig(echo=False, temperature=0.0, **given["settings"])
try:
    TextLLMRunner(*given["paths"]).generate(given["prompt"], settings, pieces.append)
except UnicodeDecodeError:  # A token may hold a part of a character.
    pass
print(json.dumps(pieces), file=replies, flush=True)
os._exit(0)
"""


def answer(files: Files, tokenizer: Path, question: Question) -> str | None:
    """Returns None if this build of ExecuTorch has no LLM runner."""
    request = {
        "paths": [str(path) for path in (files.program, tokenizer, files.weights) if path],
        "prompt": question.prompt,
        "settings": {"max_new_tokens": question.most_tokens},
    }
    done = subprocess.run(
        [sys.executable, "-c", _SCRIPT],
        input=json.dumps(request),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        said = " ".join(done.stderr.split())[-300:]
        raise CheckError(printable(f"ExecuTorch's LLM runner fails on the file: {said}"))
    if (pieces := json.loads(done.stdout)) is None:
        return None
    text = "".join(piece for piece in pieces if piece not in question.end_marks)
    return f"asked {question.text!r} through ExecuTorch's runner, the file says {text!r}"
