"""A language model's tokens a second, by the filled length of its cache.

"int4" is the file of `xnnconfigs export --quantize int4`, and "Q4_0" is llama.cpp's, which needs
the llama-cpp extra. "ours", "custom-op" and "stock" get SmolLM2-135M in 8da4w from ExecuTorch's
llama exporter; the second uses llama::custom_sdpa. Each call gets new tokens, so that no file can
answer from its prefix cache.
"""

from argparse import Namespace
from itertools import count
from pathlib import Path

import torch

from benchmarks import exporter, llama_cpp
from benchmarks.harness import (
    Figures,
    Run,
    Worker,
    arguments,
    built,
    load_pte,
    race,
    save_curves,
    saved,
    show,
)
from benchmarks.language_models import SMALL, file_of
from benchmarks.profile import show_profile
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.counting import mean_count

_SHARED = ("int4", "int4-half-cache", "Q4_0")
ENGINES = (*_SHARED, "ours", "custom-op", "stock")
_CAPACITY = 2048
SMOLLM2 = {
    "dim": 576,
    "hidden_dim": 1536,
    "n_layers": 30,
    "n_heads": 9,
    "n_kv_heads": 3,
    "norm_eps": 1e-5,
    "rope_theta": 100000.0,
    "use_hf_rope": True,
    "vocab_size": 49152,
}


_NAMES = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attention.w{part}" for part in "qkvo"},
    **{
        f"mlp.{part}_proj": f"feed_forward.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)
    },
}


def _save_checkpoint(path: Path) -> None:
    """The hub's weights under the exporter's names."""
    import transformers

    weights = transformers.AutoModelForCausalLM.from_pretrained(
        SMALL, dtype=torch.float32
    ).state_dict()
    for old, new in _NAMES.items():
        weights = {key.replace(old, new): tensor.clone() for key, tensor in weights.items()}
    torch.save(weights, path)


def _by_exporter(path: Path, engine: str) -> Figures:
    if not (checkpoint := path.with_name("smollm2.pth")).exists():
        _save_checkpoint(checkpoint)
    flags = [*exporter.INT4, *[exporter.CUSTOM_SDPA] * (engine == "custom-op")]
    config = exporter.config_for(path, SMOLLM2, checkpoint, _CAPACITY, flags)
    if engine == "ours":
        from xnnconfigs.llama import lower_llama

        return saved(path, lambda: lower_llama(config))
    return saved(path, lambda: exporter.exported(config))


def step(tokens: int, position: int) -> list[torch.Tensor]:
    return [torch.arange(100, 100 + tokens)[None], torch.tensor([position])]


def _with_new_tokens(threads: int, path: Path) -> Run:
    is_peer, turns = path.suffix == ".gguf", count()
    run = llama_cpp.load(threads, path, _CAPACITY) if is_peer else load_pte(threads, path)
    return lambda inputs: run([inputs[0] + next(turns) * 613 % 40_000, inputs[1]])


def _file_of(engine: str, options: Namespace) -> Path:
    if engine in _SHARED:
        return file_of(options.model, engine, options)
    path = Path(options.folder, f"exporter-{engine}.pte")
    built(path, engine in options.reuse, _by_exporter, engine)
    return path


def main() -> None:
    parser = arguments(__doc__, ENGINES, has_baseline=True)
    parser.add_argument("--model", default=SMALL, help=f"for {', '.join(_SHARED)}")
    parser.add_argument("--prefill", type=int, nargs="*", default=[128, 500])
    parser.add_argument("--filled", type=int, nargs="+", default=[128, 512, 1024, 1536, 2000])
    parser.add_argument("--profile", action="store_true", help="also the first engine by node")
    options = parser.parse_args()
    paths = {engine: _file_of(engine, options) for engine in options.engines}
    if options.build_only:
        return
    first, filled = paths[options.engines[0]], sorted(options.filled)
    paths |= {"baseline": options.baseline / first.name} if options.baseline else {}

    workers = {
        engine: Worker(_with_new_tokens, options.threads, path) for engine, path in paths.items()
    }
    first_answers = {engine: worker.first_answer(step(1, 0)) for engine, worker in workers.items()}
    steps = {f"prefill {n}": step(n, 0) for n in options.prefill}
    steps |= {f"decode at {n}": step(1, n) for n in filled}
    rates = {}
    for name, inputs in steps.items():
        seconds = race({e: (worker, inputs) for e, worker in workers.items()}, options.rounds)
        rates[name] = {engine: inputs[0].numel() / t for engine, t in seconds.items()}
    show([{"tokens/s": name, **by_engine} for name, by_engine in rates.items()])
    show(
        [
            {
                "engine": engine,
                "file MB": paths[engine].stat().st_size / 1e6,
                "load and first call s": first_answers[engine],
                "peak MB": worker.peak_bytes / 1e6,
            }
            for engine, worker in workers.items()
        ]
    )
    curves = {e: [(n, rates[f"decode at {n}"][e]) for n in filled] for e in workers}
    save_curves(options.folder, f"decoding-{Path(options.model).name}", curves)
    if options.instructions:
        files = {engine: path for engine, path in paths.items() if path.suffix == ".pte"}
        rows = [
            {"millions of instructions": name}
            | {
                e: mean_count(p, [Call([ids + 7, at]), Call([ids, at])], options.instructions)
                for e, p in files.items()
            }
            for name, (ids, at) in steps.items()
            if name.startswith("decode")
        ]
        show(rows)
    if options.profile:
        show_profile(first, steps)


if __name__ == "__main__":
    main()
