"""SmolLM2-135M, in tokens/s over the filled length of its cache.

"ours", "custom-op" and "stock" get the same 8da4w model from ExecuTorch's llama exporter; the
second with llama::custom_sdpa. "hub" is `xnnconfigs export --quantize int4`, whose table has 4 bits
too, and "hub-half" adds half_cache. "llama.cpp" runs Q4_0, and needs the llama-cpp extra.
"""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from benchmarks import exporter, llama_cpp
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
from benchmarks.perplexity import perplexity
from benchmarks.profile import show_profile

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENGINES = ("ours", "hub", "hub-half", "llama.cpp", "custom-op", "stock")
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


def _model(layers: int = 30, name: str = NAME) -> Any:
    import transformers

    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(name, dtype=torch.float32, num_hidden_layers=layers)


def _save_checkpoint(path: Path) -> None:
    """The hub's weights under the exporter's names."""
    weights = _model().state_dict()
    for old, new in _NAMES.items():
        weights = {key.replace(old, new): tensor.clone() for key, tensor in weights.items()}
    torch.save(weights, path)


def _build(path: Path, engine: str, options: Namespace) -> Figures:
    if engine == "llama.cpp":
        return llama_cpp.build(path, _model(options.layers, options.model))
    if engine.startswith("hub"):
        from xnnconfigs import hub

        settings: dict[str, Any] = {"capacity": options.capacity}
        settings["quantize"] = None if options.fp32 else "int4"
        settings |= {} if options.fp32 else {"max_loss": 1e9}  # A few layers make no model.
        settings["enable"] = ["half_cache"] if engine == "hub-half" else []
        return saved(path, lambda: hub.export(_model(options.layers, options.model), **settings))
    if not (checkpoint := options.folder / "smollm2.pth").exists():
        _save_checkpoint(checkpoint)
    return _by_exporter(path, engine, options)


def _by_exporter(path: Path, engine: str, options: Namespace) -> Figures:
    flags = [] if options.fp32 else [*exporter.INT4]
    flags += [exporter.CUSTOM_SDPA] if engine == "custom-op" else []
    shape, checkpoint = {**SMOLLM2, "n_layers": options.layers}, options.folder / "smollm2.pth"
    config = exporter.config_for(path, shape, checkpoint, options.capacity, flags)
    if engine == "ours":
        from xnnconfigs.llama import lower_llama

        return saved(path, lambda: lower_llama(config))
    return saved(path, lambda: exporter.exported(config))


def step(tokens: int, position: int) -> list[torch.Tensor]:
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


def _start(engine: str, path: Path, options: Namespace) -> Worker:
    if engine == "llama.cpp":
        return Worker(llama_cpp.load, options.threads, path, options.capacity)
    return Worker(load_pte, options.threads, path)


def main() -> None:
    parser = arguments(__doc__, ENGINES, has_baseline=True)
    parser.add_argument("--model", default=NAME, help="for hub and llama.cpp")
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--capacity", type=int, default=2048)
    parser.add_argument("--fp32", action="store_true", help="instead of 4 bits, but for llama.cpp")
    parser.add_argument("--prefill", type=int, nargs="*", default=[128, 500])
    parser.add_argument("--filled", type=int, nargs="+", default=[128, 512, 1024, 1536, 2000])
    parser.add_argument("--perplexity", type=int, metavar="TOKENS", help="also on this much text")
    parser.add_argument("--profile", action="store_true", help="also the first engine by node")
    options = parser.parse_args()

    stem = f"decoder-{options.layers}x{options.capacity}-{'fp32' if options.fp32 else '8da4w'}"
    paths = {
        e: options.folder / f"{stem}-{e}.{'gguf' if e == 'llama.cpp' else 'pte'}"
        for e in options.engines
    }
    figures = {e: built(p, e in options.reuse, _build, e, options) for e, p in paths.items()}
    if options.build_only:
        return show([{"engine": e, **f} for e, f in figures.items()])
    if options.baseline:
        paths["baseline"] = options.baseline / paths[options.engines[0]].name
        figures["baseline"] = {"file MB": paths["baseline"].stat().st_size / 1e6}

    workers = {engine: _start(engine, path, options) for engine, path in paths.items()}
    first_answers = {engine: worker.first_answer(step(1, 0)) for engine, worker in workers.items()}
    steps = {f"prefill {n}": step(n, 0) for n in options.prefill}
    steps |= {f"decode at {n}": step(1, n) for n in sorted(options.filled)}
    rates = {}
    for name, inputs in steps.items():
        seconds = race({e: (worker, inputs) for e, worker in workers.items()}, options.rounds)
        rates[name] = {engine: inputs[0].numel() / t for engine, t in seconds.items()}
    show([{"tokens/s": name, **by_engine} for name, by_engine in rates.items()])

    first, rows = options.engines[0], []
    for engine, worker in workers.items():
        worker.time(step(128, 0))
        row = {
            "engine": engine,
            f"differs from {first}": relative_error(worker.output, workers[first].output),
            "load and first call s": first_answers[engine],
            "peak growth MB": worker.peak_bytes / 1e6,
        }
        rows.append(row | figures[engine])
    for row, worker in zip(rows, workers.values(), strict=True):
        if options.perplexity:
            row["perplexity"] = perplexity(worker, NAME, options.perplexity)
    show(rows)
    filled = sorted(options.filled)
    decode = {e: [rates[f"decode at {n}"][e] for n in filled] for e in workers}
    _plot(options.folder / f"{stem}.png", filled, decode)
    if options.instructions:
        from benchmarks.counting import show_counts

        decoding = {name: inputs for name, inputs in steps.items() if name.startswith("decode")}
        show_counts(paths, decoding, options.instructions)
    if options.profile:
        show_profile(paths[first], steps)


if __name__ == "__main__":
    main()
