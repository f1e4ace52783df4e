"""A Mixtral block with 2 of its 8 experts active, as a share of the time that all 8 take.

"All" runs every expert's plain linears on every token, and weighs their results.
"""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import Figures, Worker, arguments, built, load_pte, race, saved, show
from benchmarks.models import Call

WIDTH, TOKENS = 512, (1, 32, 128)


def _all_experts(block: Any, x: torch.Tensor) -> torch.Tensor:
    weights, result = F.linear(x, block.gate.weight).softmax(-1), torch.zeros_like(x)
    for expert, down in enumerate(block.experts.down_proj):
        gate, up = F.linear(x, block.experts.gate_up_proj[expert]).chunk(2, -1)
        result = result + F.linear(F.silu(gate) * up, down) * weights[..., expert, None]
    return result


def _build(path: Path, engine: str, quantize: str | None) -> Figures:
    import transformers

    import xnnconfigs

    sizes = {"hidden_size": WIDTH, "intermediate_size": 1792, "num_hidden_layers": 1}
    config = transformers.MixtralConfig(**sizes, vocab_size=8, num_attention_heads=8)
    kind = "grouped_mm" if engine == "all" else engine
    block = transformers.AutoModel.from_config(config, experts_implementation=kind).layers[0].mlp
    module = Call(block, _all_experts if engine == "all" else lambda m, x: m(x))
    tokens = {1: torch.export.Dim("tokens", min=1, max=max(TOKENS))}
    example = (torch.randn(1, 5, WIDTH),)
    program = torch.export.export(
        module.eval().requires_grad_(False), example, dynamic_shapes=((tokens,),), strict=True
    )
    return saved(path, lambda: xnnconfigs.lower(program, quantize=quantize))


def main() -> None:
    parser = arguments(__doc__, ["all", "grouped_mm", "batched_mm"])
    parser.add_argument("--quantize", choices=["int8", "int4"])
    options = parser.parse_args()
    paths = {e: options.folder / f"experts-{options.quantize}-{e}.pte" for e in options.engines}
    for engine, path in paths.items():
        built(path, engine in options.reuse, _build, engine, options.quantize)
    if options.build_only:
        return
    workers = {e: Worker(load_pte, options.threads, path) for e, path in paths.items()}
    rows = []
    for count in TOKENS:
        x = torch.randn(1, count, WIDTH, generator=torch.Generator().manual_seed(0))
        seconds = race({e: (worker, [x]) for e, worker in workers.items()}, options.rounds)
        first = seconds[options.engines[0]]
        rows.append(
            {"tokens": count, "ms": first * 1e3} | {e: t / first for e, t in seconds.items()}
        )
    show(rows)


if __name__ == "__main__":
    main()
