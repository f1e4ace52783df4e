"""SmolVLM's vision encoder, whose batch depends on how many of its images are real."""

from functools import partial

from benchmarks import engines
from benchmarks.harness import arguments, race, relative_error, show
from benchmarks.profile import show_profile


def main() -> None:
    from benchmarks import models  # Here, so that workers do not load transformers.

    # Stock yields no .pte with the default attention, so "tuned" stands for it.
    parser = arguments(__doc__, [e for e in engines.ENGINES if e != "stock"])
    parser.add_argument("--slots", type=int, default=3)
    parser.add_argument("--real", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--no-static", action="store_true", help="skip the fixed-batch peers")
    parser.add_argument("--profile", action="store_true", help="also ours by kind of node")
    options = parser.parse_args()

    name, recipe = f"smolvlm{options.slots}", partial(models.smolvlm, slots=options.slots)
    peers = {e: (e, name, recipe) for e in options.engines}
    for n in options.real if "ours" in peers and not options.no_static else []:
        peers[f"static {n}"] = "ours", f"static{n}", partial(models.smolvlm_static, count=n)
    figures = {label: engines.build(*peer, options) for label, peer in peers.items()}
    if options.build_only:
        return

    workers = {label: engines.start(*peer, options) for label, peer in peers.items()}
    entrants = {
        (label, n): (worker, [models.images(n if "static" in label else options.slots, n)])
        for n in options.real
        for label, worker in workers.items()
        if label in ("ours", "onnxruntime", "eager", f"static {n}")
    }
    seconds = race(entrants, options.rounds)
    if "tuned" in workers:  # It takes minutes, so it runs once.
        n = options.real[0]
        entrants["tuned", n] = workers["tuned"], [models.images(options.slots, n)]
        seconds["tuned", n] = workers["tuned"].time(entrants["tuned", n][1])

    eager, first, rows = recipe("sdpa").module, options.engines[0], []
    wanted = {n: eager(models.images(options.slots, n)).numpy() for n in options.real}
    for (label, n), (worker, inputs) in entrants.items():
        if label != "tuned":
            worker.time(inputs)
        rows.append(
            {
                "engine": label,
                "real images": n,
                "ms": seconds[label, n] * 1e3,
                f"time / {first}": seconds[label, n] / seconds[first, n],
                "error": f"{relative_error(worker.output, wanted[n]):.0e}",
                "peak MB": worker.peak_bytes / 1e6,
                **figures[label],
            }
        )
    show(rows)
    if options.profile:
        steps = {f"{n} real": [models.images(options.slots, n)] for n in options.real[:1]}
        show_profile(engines.file_of("ours", name, options), steps)


if __name__ == "__main__":
    main()
