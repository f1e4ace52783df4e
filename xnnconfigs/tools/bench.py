"""Times .pte files and measures their memory, for `xnnconfigs bench`."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rich.filesize import decimal

from xnnconfigs.core.errors import CheckError, InputError, printable, warn
from xnnconfigs.core.progress import Progress
from xnnconfigs.runtime import counting
from xnnconfigs.runtime.timed_file import Generation, TimedFile
from xnnconfigs.runtime.timing import TURN_SECONDS, EngineProcess, in_turns
from xnnconfigs.tools.workloads import ANSWER_TOKENS, BenchOptions, Workload, workload_of

_COUNTED_PROMPT, _COUNTED_ANSWER = 32, 16


@dataclass
class Measurement:
    """docs/cli.md describes its JSON."""

    file: str
    file_bytes: int
    methods: list[str]
    inputs: str
    load_seconds: float = 0
    first_call_seconds: float = 0
    median_call_seconds: float = 0
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    peak_bytes: int = 0
    million_instructions: dict[str, float] = field(default_factory=dict)


class _Contestant:
    """One file in its process, with the times of its turns."""

    def __init__(self, work: Workload, threads: int | None) -> None:
        self.work, self._calls, self._generations = work, list[float](), list[Generation]()
        self.process = EngineProcess(
            TimedFile, work.files.program, work.files.weights, work.methods, threads
        )

    def first_call(self) -> float:
        """For a language model it is a prompt of the most tokens that one call takes."""
        work = self.work
        seconds = self.process.ask(TimedFile.time, work.calls, 0) if work.calls else 0
        if not work.decoder:
            return seconds
        chunk = (work.prompts[0] * work.decoder.chunk)[
            : min(work.decoder.chunk, work.decoder.capacity - 1)
        ]
        return (
            seconds
            + self.process.ask(TimedFile.generate, work.decoder, chunk, 1, ()).prefill_seconds
        )

    def turn(self, number: int) -> None:
        work = self.work
        if not work.decoder:
            self._calls.append(self.process.ask(TimedFile.time, work.calls, TURN_SECONDS))
            return
        prompt = work.prompts[number]
        most = min(ANSWER_TOKENS, work.decoder.capacity - len(prompt))
        self._generations.append(
            self.process.ask(TimedFile.generate, work.decoder, prompt, most, work.end_tokens)
        )
        self._calls += self._generations[-1].step_seconds

    def measurement(self, first_call: float) -> Measurement:
        work, runs = self.work, self._generations
        size = sum(path.stat().st_size for path in (work.files.program, work.files.weights) if path)
        found = Measurement(str(work.files.program), size, work.methods, work.inputs)
        found.load_seconds, found.first_call_seconds = self.process.load_seconds, first_call
        found.median_call_seconds, found.peak_bytes = (
            statistics.median(self._calls),
            self.process.peak_bytes,
        )
        if runs:
            found.prefill_tokens_per_second = statistics.median(
                x.prompt_tokens / x.prefill_seconds for x in runs
            )
            found.decode_tokens_per_second = len(self._calls) / sum(self._calls)
        return found

    def instructions(self, cpu: str) -> dict[str, float]:
        """Counts a call, or a token of a short prompt and of the start of its answer."""
        work = self.work
        count = partial(counting.counts, work.files.program, cpu=cpu, weights=work.files.weights)
        if not work.decoder:
            return {"call": sum(count(work.calls * 2)[len(work.calls) :])}
        prompt = work.prompts[0][-_COUNTED_PROMPT:]
        most = min(_COUNTED_ANSWER, work.decoder.capacity - len(prompt))
        answer = self.process.ask(TimedFile.generate, work.decoder, prompt, most, ()).answer[:-1]
        feed = partial(self.process.ask, TimedFile.calls_for, work.decoder)
        prefill = feed(prompt, 0)
        steps = [
            call for at, token in enumerate(answer) for call in feed([token], len(prompt) + at)
        ]
        _, *counts = count([*feed([prompt[0] ^ 1], 0), *prefill, *steps])
        return {
            "prefill_token": sum(counts[: len(prefill)]) / len(prompt),
            "decode_token": sum(counts[len(prefill) :]) / len(steps),
        }


def measure(
    works: Sequence[Workload], threads: int | None, rounds: int, cpu: str | None, progress: Progress
) -> list[Measurement]:
    with ExitStack() as stack:
        contestants, first_calls = [], []
        for work in works:
            progress(f"loading {printable(str(work.files.program))}")
            try:
                contestants.append(_Contestant(work, threads))
                stack.enter_context(contestants[-1].process)
                first_calls.append(contestants[-1].first_call())
            except CheckError as error:
                advice = (
                    "If it needs other inputs, give --inputs. If it has a .ptd, give --weights."
                )
                problem = f"{work.files.program} does not run on {work.inputs}: {error}. {advice}"
                raise (
                    CheckError(problem, True) if error.crashed else InputError(problem)
                ) from error
        progress("timing")
        in_turns({each: each.turn for each in contestants}, rounds)
        found = [
            each.measurement(first) for each, first in zip(contestants, first_calls, strict=True)
        ]
        for each, measurement in zip(contestants, found, strict=True) if cpu else ():
            progress(f"counting the Arm instructions of {printable(measurement.file)}")
            measurement.million_instructions = each.instructions(str(cpu))
    return found


def peak_after_export(path: Path, weights: Path | None, progress: Progress) -> int | None:
    """Returns the peak that `bench` would give, or None with a warning."""
    if not path.is_file():
        return None
    progress("measuring the peak memory")
    try:
        contestant = _Contestant(workload_of(path, BenchOptions(weights, reads_text=False)), None)
        with contestant.process:
            contestant.first_call()
            return contestant.process.peak_bytes
    except (CheckError, InputError) as error:
        warn(f"Could not measure the peak memory, since the file rejects made-up inputs: {error}")
        return None


def table(found: Sequence[Measurement]) -> list[str]:
    """Returns a column for each file. Later columns also give their ratio to the first."""
    rows = [["", *(each.file for each in found)]]

    def add(title: str, values: Sequence[float | None], shown: Callable[[Any], str]) -> None:
        ratios = [
            f" ({x / values[0]:.2f}x)" if at and x and values[0] else ""
            for at, x in enumerate(values)
        ]
        if any(x is not None for x in values):
            rows.append(
                [
                    title,
                    *(
                        "-" if x is None else shown(x) + r
                        for x, r in zip(values, ratios, strict=True)
                    ),
                ]
            )

    add("file size", [each.file_bytes for each in found], decimal)
    add("load", [each.load_seconds for each in found], _time)
    add("first call", [each.first_call_seconds for each in found], _time)
    add("median call", [each.median_call_seconds for each in found], _time)
    add("prefill, tokens/s", [each.prefill_tokens_per_second for each in found], "{:,.0f}".format)
    add("decode, tokens/s", [each.decode_tokens_per_second for each in found], "{:,.1f}".format)
    add("peak memory", [each.peak_bytes for each in found], decimal)
    for unit in ("call", "prefill_token", "decode_token"):
        counts = [each.million_instructions.get(unit) for each in found]
        add(f"Arm instructions per {unit.replace('_', ' ')}", counts, "{:,.2f} M".format)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return lines + [f"{x.file}: {' and '.join(x.methods)} on {x.inputs}" for x in found]


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
