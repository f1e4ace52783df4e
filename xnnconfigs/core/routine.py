"""A method with branches and loops, as calls of straight-line regions.

The pipeline lowers each region as a program of its own, and then links their instructions with
jumps. `run` does in eager PyTorch what the linked method does on the runtime.
"""

import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import torch

_MOST_ROUNDS, _MOST_SECONDS, _ROUNDS_ALWAYS_GIVEN = 100_000, 10, 2048


class Slot:
    """A value that passes from one step to another. Only a method's input may be no tensor."""


@dataclass(frozen=True)
class RegionCall:
    """Runs a region, or the routine of that name."""

    region: str
    inputs: list[Slot]
    outputs: list[Slot]


@dataclass(frozen=True)
class StepBlock:
    """Steps that run in order. Its own steps make its results."""

    steps: list["Step"] = field(default_factory=list)
    results: list[Slot] = field(default_factory=list)


@dataclass(frozen=True)
class Branch:
    """The outputs are the results of the block that has run."""

    condition: Slot
    then: StepBlock
    otherwise: StepBlock = field(default_factory=StepBlock)
    outputs: list[Slot] = field(default_factory=list)


@dataclass(frozen=True)
class Loop:
    """Runs the body while the condition's result holds.

    The `carried` slots start as `initial`, and then hold the body's results, also after the loop.
    """

    initial: list[Slot]
    carried: list[Slot]
    condition: StepBlock
    body: StepBlock


@dataclass(frozen=True)
class Scan:
    """Runs the body once for each row of the sequences.

    Its first results are carried, as in a `Loop`, and the others are stacked.
    """

    initial: list[Slot]
    carried: list[Slot]
    sequences: list[Slot]
    rows: list[Slot]
    body: StepBlock
    stacked: list[Slot]


Step: TypeAlias = RegionCall | Branch | Loop | Scan


@dataclass(frozen=True)
class Routine:
    inputs: list[Slot]
    body: StepBlock


Routines: TypeAlias = Mapping[str, Routine]


@dataclass(frozen=True)
class Linking:
    """How a caller joins programs that it has traced one by one."""

    routines: Routines = field(default_factory=dict)
    """Methods that call some of the programs as their regions."""
    hidden: Collection[str] = ()
    """The programs that are no methods of the file."""
    guessing: Collection[str] = ()
    """Those whose errors cost only time, as a draft model's do. They are quantized apart."""
    exact: Collection[str] = ()
    """Those that are never quantized, such as a spectrogram."""

    def joined(self, routines: Routines, hidden: Collection[str]) -> "Linking":
        return replace(self, routines={**self.routines, **routines}, hidden=[*self.hidden, *hidden])


class EndlessLoop(RuntimeError):
    """Eager PyTorch has given up on a loop."""


def rounds() -> Iterator[int]:
    """Counts the rounds of a `while` loop in eager, and raises once it seems never to end."""
    deadline = time.process_time() + _MOST_SECONDS
    for count in range(_MOST_ROUNDS):
        if count > _ROUNDS_ALWAYS_GIVEN and time.process_time() > deadline:
            break
        yield count
    raise EndlessLoop(f"a loop has not ended after {count:,} rounds")


def steps_in(block: StepBlock) -> Iterator[Step]:
    """Yields each step, and after it the steps inside it."""
    for step in block.steps:
        yield step
        if isinstance(step, Branch):
            yield from (*steps_in(step.then), *steps_in(step.otherwise))
        elif isinstance(step, Loop):
            yield from (*steps_in(step.condition), *steps_in(step.body))
        elif isinstance(step, Scan):
            yield from steps_in(step.body)


def regions_of(name: str, routines: Routines) -> list[str]:
    """Returns the region of each call that a method makes. A plain method is its own region."""
    if name not in routines:
        return [name]
    calls = (step for step in steps_in(routines[name].body) if isinstance(step, RegionCall))
    return [region for call in calls for region in regions_of(call.region, routines)]


RunRegion: TypeAlias = Callable[[str, list[Any]], Sequence[Any]]


def run(name: str, inputs: Sequence[Any], routines: Routines, run_region: RunRegion) -> list[Any]:
    """Returns the results of a method or region."""
    if name not in routines:
        return list(run_region(name, list(inputs)))
    frame = _Frame(routines, run_region)
    frame.put(routines[name].inputs, inputs)
    return frame.block(routines[name].body)


@dataclass
class _Frame:
    routines: Routines
    run_region: RunRegion
    values: dict[Slot, Any] = field(default_factory=dict)

    def get(self, slots: list[Slot]) -> list[Any]:
        return [self.values[slot] for slot in slots]

    def put(self, slots: list[Slot], values: Sequence[Any]) -> None:
        self.values.update(zip(slots, values, strict=True))

    def block(self, block: StepBlock) -> list[Any]:
        for step in block.steps:
            if isinstance(step, RegionCall):
                found = run(step.region, self.get(step.inputs), self.routines, self.run_region)
                self.put(step.outputs, found)
            elif isinstance(step, Branch):
                taken = step.then if self.values[step.condition] else step.otherwise
                self.put(step.outputs, self.block(taken))
            elif isinstance(step, Loop):
                self._loop(step)
            else:
                self._scan(step)
        return self.get(block.results)

    def _loop(self, loop: Loop) -> None:
        self.put(loop.carried, self.get(loop.initial))
        for _ in rounds():
            if not self.block(loop.condition)[0]:
                return
            self.put(loop.carried, self.block(loop.body))

    def _scan(self, scan: Scan) -> None:
        self.put(scan.carried, self.get(scan.initial))
        made = []
        for rows in zip(*self.get(scan.sequences), strict=True):
            self.put(scan.rows, rows)
            results = self.block(scan.body)
            self.put(scan.carried, results[: len(scan.carried)])
            made.append(results[len(scan.carried) :])
        self.put(scan.stacked, [torch.stack(each) for each in zip(*made, strict=True)])


def call(region: str, *inputs: Slot, outputs: int = 0) -> RegionCall:
    return RegionCall(region, list(inputs), [Slot() for _ in range(outputs)])


def repeat(at_first: Slot, steps: list[Step], again: Slot) -> Loop:
    """Returns a loop that starts if `at_first` holds, and goes on while its steps give `again`."""
    holds = Slot()
    return Loop([at_first], [holds], StepBlock([], [holds]), StepBlock(steps, [again]))
