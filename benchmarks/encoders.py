"""Encoders through xnnconfigs, stock, hand-tuned stock, ONNX Runtime and eager PyTorch."""

import statistics
from argparse import Namespace

from benchmarks import engines, gemm
from benchmarks.harness import Worker, arguments, load_pte, race, relative_error, show
from benchmarks.profile import show_profile


def compare(name: str, recipe: engines.Recipe, options: Namespace) -> dict[str, float]:
    """Prints one model's table and returns each engine's time relative to the first's."""
    figures = {e: engines.build(e, name, recipe, options) for e in options.engines}
    if options.build_only:
        return {}
    model = recipe("sdpa")
    wanted, flop = model.module(*model.inputs).numpy(), gemm.flop_of(model.module, model.inputs)
    entrants = {e: (engines.start(e, name, recipe, options), model.inputs) for e in figures}
    if options.baseline:
        path = options.baseline / engines.file_of("ours", name, options).name
        entrants["baseline"] = Worker(load_pte, options.threads, path), model.inputs
        figures["baseline"] = {}
    first_answers = {e: worker.first_answer(x) for e, (worker, x) in entrants.items()}
    entrants["gemm"] = gemm.start(options), gemm.INPUTS
    seconds = race(entrants, options.rounds)
    rate, first = gemm.FLOP / seconds["gemm"], options.engines[0]
    ratios = {e: seconds[e] / seconds[first] for e in figures}
    print(f"{name}: {flop / 1e9:.1f} GFLOP; a plain GEMM ran at {rate / 1e9:.0f} GFLOP/s")
    show(
        [
            {
                "engine": e,
                "ms": seconds[e] * 1e3,
                f"time / {first}": ratios[e],
                "% of GEMM": round(100 * flop / seconds[e] / rate),
                "error": f"{relative_error(entrants[e][0].output, wanted):.0e}",
                "load and first call ms": first_answers[e] * 1e3,
                "peak MB": entrants[e][0].peak_bytes / 1e6,
                **figures[e],
            }
            for e in figures
        ]
    )
    for worker, _ in entrants.values():
        worker.close()
    if options.instructions:
        from benchmarks.counting import show_counts

        ours = (e for e in options.engines if e.startswith(("ours", "with")))
        paths = {e: engines.file_of(e, name, options) for e in ours}
        paths |= {"baseline": path} if options.baseline else {}
        show_counts(paths, {name: model.inputs}, options.instructions)
    if options.profile:
        show_profile(engines.file_of("ours", name, options), {"forward": model.inputs})
    return ratios


def main() -> None:
    from benchmarks import models, vision  # Here, so that workers do not load transformers.

    recipes = models.ENCODERS | vision.MODELS
    parser = arguments(__doc__, engines.ENGINES, has_baseline=True)
    parser.add_argument("--models", nargs="+", choices=recipes, default=list(models.ENCODERS))
    parser.add_argument("--vision", action="store_true", help="the vision and audio models instead")
    parser.add_argument("--without", nargs="+", default=[], help="also ours with a config off")
    parser.add_argument("--with", nargs="+", default=[], dest="enabled", help="or with one on")
    parser.add_argument("--profile", action="store_true", help="also ours by kind of node")
    options = parser.parse_args()
    options.engines += [f"without-{config}" for config in options.without]
    options.engines += [f"with-{config}" for config in options.enabled]
    names = vision.MODELS if options.vision else options.models
    ratios = [compare(name, recipes[name], options) for name in names]
    for engine in [] if options.build_only else options.engines[1:]:
        mean = statistics.geometric_mean(r[engine] for r in ratios)
        print(f"{engine} / {options.engines[0]}, geometric mean: {mean:.2f}")


if __name__ == "__main__":
    main()
