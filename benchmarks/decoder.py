"""SmolLM2-135M, in tokens/s over the filled length of its cache.

All engines get the same model from ExecuTorch's llama exporter:
"custom-op" is the exporter with llama::custom_sdpa, "stock" the exporter without it.
"""

import json
from argparse import Namespace
from pathlib import Path

import torch

from benchmarks.harness import (
    Figures,
    Worker,
    arguments,
    built,
    load_pte,
    race,
    relative_error,
    saved,
    show,
)
from benchmarks.profile import show_profile

SMOLLM2 = {
    "dim": 576,
    "hidden_dim": 1536,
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

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    weights = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32
    ).state_dict()
    for old, new in _NAMES.items():
        weights = {key.replace(old, new): tensor.clone() for key, tensor in weights.items()}
    torch.save(weights, path)


def _build(path: Path, engine: str, options: Namespace) -> Figures:
    from executorch.examples.models.llama import export_llama_lib
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    params = path.with_suffix(".params")
    params.write_text(json.dumps({**SMOLLM2, "n_layers": options.layers}))
    flags = ["-p", str(params), "-X", "--xnnpack-extended-ops", "-kv", "-d", "fp32"]
    flags += ["--max_seq_length", "512", "--max_context_length", str(options.capacity)]
    flags += ["-c", str(options.folder / "smollm2.pth"), "--output_name", str(path)]
    flags += [] if options.fp32 else ["-qmode", "8da4w", "--group_size", "32"]
    flags += ["--use_sdpa_with_kv_cache"] if engine == "custom-op" else []
    config = LlmConfig.from_args(export_llama_lib.build_args_parser().parse_args(flags))
    if engine == "ours":
        from xnnconfigs.llama import lower_llama

        return saved(path, lambda: lower_llama(config))
    return saved(path, lambda: export_llama_lib._export_llama(config).export_program)


def _step(tokens: int, position: int) -> list[torch.Tensor]:
    return [torch.arange(100, 100 + tokens)[None], torch.tensor([position])]


def _plot(path: Path, lengths: list[int], rates: dict[str, list[float]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for engine, values in rates.items():
        axes.plot(lengths, values, marker="o", label=engine)
    axes.set(xlabel="filled positions", ylabel="decoded tokens/s", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = arguments(__doc__, ["ours", "custom-op", "stock"])
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--capacity", type=int, default=2048)
    parser.add_argument("--fp32", action="store_true", help="instead of 8da4w")
    parser.add_argument("--prefill", type=int, nargs="*", default=[128, 500])
    parser.add_argument("--filled", type=int, nargs="+", default=[128, 512, 1024, 1536, 2000])
    parser.add_argument("--profile", action="store_true", help="also ours by kind of node")
    options = parser.parse_args()

    stem = f"decoder-{options.layers}x{options.capacity}-{'fp32' if options.fp32 else '8da4w'}"
    options.folder.mkdir(parents=True, exist_ok=True)
    if not (checkpoint := options.folder / "smollm2.pth").exists():
        _save_checkpoint(checkpoint)
    paths = {e: options.folder / f"{stem}-{e}.pte" for e in options.engines}
    figures = {e: built(p, e in options.reuse, _build, e, options) for e, p in paths.items()}
    if options.build_only:
        return show([{"engine": e, **f} for e, f in figures.items()])

    workers = {e: Worker(load_pte, options.threads, p, True) for e, p in paths.items()}
    steps = {f"prefill {n}": (n, 0) for n in options.prefill}
    steps |= {f"decode at {n}": (1, n) for n in options.filled}
    entrants = {(e, s): (w, _step(*steps[s])) for s in steps for e, w in workers.items()}
    rate = {key: steps[key[1]][0] / t for key, t in race(entrants, options.rounds).items()}
    first, *others = options.engines
    show(
        [
            {
                "tokens/s": s,
                **{e: rate[e, s] for e in workers},
                **{f"{first} / {e}": rate[first, s] / rate[e, s] for e in others},
            }
            for s in steps
        ]
    )
    for worker in workers.values():
        worker.time(_step(128, 0))
    errors = {e: relative_error(w.output, workers[first].output) for e, w in workers.items()}
    show(
        [
            {"engine": e, f"differs from {first}": errors[e], "peak MB": w.peak_mb, **figures[e]}
            for e, w in workers.items()
        ]
    )
    decode = {e: [rate[e, f"decode at {n}"] for n in options.filled] for e in workers}
    _plot(options.folder / f"{stem}.png", options.filled, decode)
    if options.profile:
        show_profile(paths["ours"], {name: _step(*step) for name, step in steps.items()})


if __name__ == "__main__":
    main()
