"""KL divergence against file size: our settings, and llama.cpp's quantizers with an imatrix.

Our files run on the runtime. llama.cpp's weights are dequantized and run in eager PyTorch, on the
same text. benchmarks/language_models.py says what its files need.
"""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from benchmarks import llama_cpp
from benchmarks.harness import arguments, load_pte, save_curves, show
from benchmarks.language_models import FORMATS_OF_LLAMA_CPP, SMALL, file_of

_OURS = ("int4-73MB", "int4", "int4-92MB", "int8")
_SCORED, _TOKENS = "execmodel", 384


def _row(setting: str, path: Path, got: torch.Tensor, wanted: torch.Tensor) -> dict[str, Any]:
    gaps = wanted.log_softmax(-1) - got.log_softmax(-1)
    return {
        "by": "llama.cpp" if path.suffix == ".gguf" else "xnnconfigs",
        "setting": setting,
        "MB": path.stat().st_size / 1e6,
        "KL": float((wanted.softmax(-1) * gaps).sum(-1).mean()),
        "top-1 %": 100 * float((got.argmax(-1) == wanted.argmax(-1)).float().mean()),
    }


@torch.no_grad()
def main() -> None:
    parser = arguments(__doc__, (*_OURS, *FORMATS_OF_LLAMA_CPP))
    parser.add_argument("--model", default=SMALL)
    options, rows = parser.parse_args(), []
    paths = {setting: file_of(options.model, setting, options) for setting in options.engines}
    if options.build_only:
        return
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": " ".join(topics[_SCORED].split())}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[:, :_TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    wanted = model(ids).logits[0]
    for setting, path in paths.items():
        if path.suffix == ".gguf":
            llama_cpp.load_weights(model, path)
            got = model(ids).logits[0]
        else:
            run = load_pte(options.threads, path)
            steps = (
                [ids[:, at : at + 1].clone(), torch.tensor([at])] for at in range(ids.shape[1])
            )
            got = torch.stack([run(step).flatten().clone() for step in steps])
        rows.append(_row(setting, path, got, wanted))
    show(rows)
    curves = {
        maker: [(row["MB"], row["KL"], row["setting"]) for row in rows if row["by"] == maker]
        for maker in ("xnnconfigs", "llama.cpp")
    }
    save_curves(options.folder, f"loss-{Path(options.model).name}", curves)


if __name__ == "__main__":
    main()
