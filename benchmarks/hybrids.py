"""LFM2-350M and Qwen3.5-0.8B in int4, with random weights, in tokens/s.

"ours" is `xnnconfigs export --quantize int4g32`. "custom-op" is ExecuTorch's own export of LFM2, in
8da4w with llama::custom_sdpa.
"""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import torch

from benchmarks import exporter
from benchmarks.decoder import step
from benchmarks.harness import Figures, Run, Worker, arguments, built, load_pte, race, saved, show

_CAPACITY, _PROMPT, _STEPS = 2048, 64, 32
_LFM2_LAYERS = ["full_attention" if n in (2, 5, 8, 10, 12, 14) else "conv" for n in range(16)]
_SHAPES: dict[str, dict[str, Any]] = {
    "lfm2": {
        "vocab_size": 65536,
        "hidden_size": 1024,
        "intermediate_size": 6656,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "layer_types": _LFM2_LAYERS,
    },
    "qwen3_5_text": {
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}
_LFM2_FOR_EXPORTER = {
    "dim": 1024,
    "hidden_dim": 4608,
    "n_heads": 16,
    "n_kv_heads": 8,
    "n_layers": 16,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "vocab_size": 65536,
    "use_hf_rope": True,
    "use_qk_norm": True,
    "qk_norm_before_rope": True,
    "layer_types": _LFM2_LAYERS,
}


def _model(family: str) -> Any:
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_SHAPES[family])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def _build(path: Path, family: str, engine: str) -> Figures:
    model = _model(family)
    if engine == "ours":
        from xnnconfigs import hub

        # Random weights give no distribution that rounding could keep.
        quick: dict[str, Any] = {"quantize": "int4g32", "disable": ["gptq", "rotation"]}
        quick |= {"draft": "none", "prefix_cache": False}  # A repeated call must not be skipped.
        return saved(path, lambda: hub.export(model, capacity=_CAPACITY, max_loss=1e9, **quick))
    from executorch.examples.models.lfm2.convert_weights import lfm_2_to_meta

    checkpoint, flags = path.with_suffix(".pth"), [*exporter.INT4, exporter.CUSTOM_SDPA]
    torch.save(lfm_2_to_meta({name: p.data for name, p in model.named_parameters()}), checkpoint)
    config = exporter.config_for(path, _LFM2_FOR_EXPORTER, checkpoint, _CAPACITY, flags)
    return saved(path, lambda: exporter.exported(config))


def _load(threads: int, path: Path) -> Run:
    """Recurrent state cannot repeat a position, so decode steps move on, and now and then restart.

    A restart costs a second call, which the median leaves out.
    """
    run, turns = load_pte(threads, path), cycle(range(_STEPS))
    reached = 0

    def advancing(inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        nonlocal reached
        ids, start = inputs
        start = start + next(turns) if ids.numel() == 1 else start
        if 0 < start < reached:
            run(step(1, 0))
        reached = int(start) + ids.numel()
        return run([ids, start])

    return advancing


def main() -> None:
    parser = arguments(__doc__, ("ours", "custom-op"))
    parser.add_argument("--families", nargs="+", choices=_SHAPES, default=list(_SHAPES))
    options = parser.parse_args()
    for family in options.families:
        engines = [engine for engine in options.engines if engine == "ours" or family == "lfm2"]
        paths = {engine: options.folder / f"{family}-{engine}.pte" for engine in engines}
        figures = {e: built(p, e in options.reuse, _build, family, e) for e, p in paths.items()}
        show([{family: engine, **each} for engine, each in figures.items()])
        if options.build_only:
            continue
        steps = {f"decode at {n}": step(1, n) for n in (_PROMPT, 2000)}
        steps[f"prefill {_PROMPT}"] = step(_PROMPT, 0)
        workers = {e: Worker(_load, options.threads, p) for e, p in paths.items()}
        rows = []
        for name, inputs in steps.items():
            seconds = race({e: (worker, inputs) for e, worker in workers.items()}, options.rounds)
            rows.append({"tokens/s": name} | {e: inputs[0].numel() / t for e, t in seconds.items()})
        show(rows)


if __name__ == "__main__":
    main()
