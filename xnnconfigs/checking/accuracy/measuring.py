"""Measures a quantized model's accuracy, from a file's outputs or in eager."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from xnnconfigs.analysis import outputs
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.outputs import Measured
from xnnconfigs.analysis.selections import is_draw, is_ranking
from xnnconfigs.checking.accuracy.summary import Pair
from xnnconfigs.checking.difference import returned
from xnnconfigs.checking.eager import Eager
from xnnconfigs.checking.trial import Trial

Models = Mapping[str, Snapshot]


@dataclass(frozen=True)
class Tensors:
    """Those by which a quantized model is judged, by method."""

    returned: dict[str, list[Measured]]
    hidden: dict[str, list[Measured]]
    """The file does not return them, or draws other random numbers for them than eager."""

    @classmethod
    def of(cls, floats: Models) -> "Tensors":
        sizes, found = outputs.vocabularies(floats.values()), cls({}, {})
        for name, method in floats.items():
            drawn, listed = method.reached_from(is_draw), outputs.measured(method, sizes)
            found.hidden[name] = [t for t in listed if t.reader or t.node_in(method) in drawn]
            found.returned[name] = [t for t in listed if t not in found.hidden[name]]
        return found

    @property
    def all(self) -> dict[str, list[Measured]]:
        return {name: self.returned[name] + self.hidden[name] for name in self.returned}


def pairs_from_file(
    floats: Models, trials: Sequence[Trial], results: Sequence[Sequence[Any]]
) -> Iterator[Pair]:
    """The results that the file returns."""
    tensors = Tensors.of(floats).returned
    for trial, got in zip(trials, results, strict=True):
        method, count = trial.call.method, len(floats[trial.call.method].returned)
        listed = tensors[method]
        if trial.meanings is not None:
            listed = [Measured(at, meaning) for at, meaning in enumerate(trial.meanings) if meaning]
        for each in listed if trial.is_measured else ():
            both = (returned(values, count)[each.output] for values in (got, trial.wanted))
            yield Pair(method, each, *both)


def pairs_in_eager(
    floats: Models,
    quantized: Models,
    trials: Sequence[Trial],
    tensors: Mapping[str, Sequence[Measured]],
    shares_state: bool,
    picks_alike: bool = False,
) -> Iterator[Pair]:
    """Yields the tensors that a file does not return, or all of them if there is no file.

    With `picks_alike`, each top-k and sort of the quantized model picks as the float model's does.
    """
    if not any(tensors[trial.call.method] for trial in trials if trial.is_measured):
        return
    nodes = [
        {(name, each): each.node_in(models[name]) for name in tensors for each in tensors[name]}
        for models in (quantized, floats)
    ]
    rankings = [n for model in floats.values() for n in model.graph.nodes if is_ranking(n)]
    rankings = rankings if picks_alike else []
    rounded = Eager(quantized, shares_state, watched=nodes[0].values())
    exact = Eager(floats, shares_state, watched=[*nodes[1].values(), *rankings])
    runs = rounded, exact
    for trial in trials:
        method = trial.call.method
        if trial.judge or not (trial.is_measured or floats[method].is_stateful):
            continue
        with torch.random.fork_rng():  # Both then draw the same numbers.
            exact.call(trial.call)
        rounded.forced = {node.name: exact.seen[node] for node in rankings if node in exact.seen}
        with torch.random.fork_rng():
            rounded.call(trial.call)
        for each in tensors[method] if trial.is_measured else ():
            got, wanted = (r.seen[n[method, each]] for r, n in zip(runs, nodes, strict=True))
            yield Pair(method, each, got, wanted)
