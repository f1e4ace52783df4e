"""A .pte inside an `EngineProcess`, and the work that is timed on it."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from xnnconfigs.compat.names import set_runtime_threads
from xnnconfigs.runtime.calls import Call
from xnnconfigs.runtime.loading import import_kernels, load_program
from xnnconfigs.runtime.timing import median_seconds, start_loading


@dataclass(frozen=True)
class DecoderMethods:
    """How a language model's file is fed."""

    step: str
    chunk: int
    capacity: int
    takes_each_position: bool
    embedding: str | None = None  # The method that turns tokens into the step's input.

    def call(self, x: torch.Tensor, start: int) -> Call:
        count = x.shape[1] if self.takes_each_position else 1
        return Call([x, torch.arange(start, start + count)], self.step)


@dataclass(frozen=True)
class Generation:
    """One prompt, and the model's own greedy answer to it."""

    prompt_tokens: int
    prefill_seconds: float
    answer: list[int]
    step_seconds: list[float]


class TimedFile:
    def __init__(
        self, path: Path, weights: Path | None, methods: Collection[str], threads: int | None
    ) -> None:
        import_kernels(path)
        torch.set_num_threads(1)
        if threads:
            set_runtime_threads(threads)
        start_loading()
        self._program = load_program(path, weights)
        self._methods = {name: self._program.load_method(name) for name in methods}

    def run(self, call: Call) -> Sequence[Any]:
        method = self._methods[call.method]
        assert method
        return method.execute(call.inputs, clone_outputs=False)

    def time(self, calls: Sequence[Call], seconds: float) -> float:
        """Returns the median time of making all these calls once."""
        return median_seconds(lambda: [self.run(call) for call in calls], seconds)

    def calls_for(self, decoder: DecoderMethods, ids: Sequence[int], start: int) -> list[Call]:
        calls = []
        for at in range(0, len(ids), decoder.chunk):
            x = torch.tensor([ids[at : at + decoder.chunk]])
            if decoder.embedding:
                x = self.run(Call([x], decoder.embedding))[0].clone()
            calls.append(decoder.call(x, start + at))
        return calls

    def feed(self, decoder: DecoderMethods, ids: Sequence[int], start: int) -> int:
        """Returns the likeliest token after these."""
        for call in self.calls_for(decoder, ids, start):
            logits = self.run(call)[0]
        return int(logits.reshape(-1, logits.shape[-1])[-1].float().numpy().argmax())

    def generate(
        self, decoder: DecoderMethods, prompt: Sequence[int], most: int, ends: Collection[int]
    ) -> Generation:
        """It first feeds another text, so that the file cannot take the prompt from its cache."""
        self.feed(decoder, [prompt[0] ^ 1], 0)
        clock = time.perf_counter()
        answer, steps = [self.feed(decoder, prompt, 0)], list[float]()
        prefill = time.perf_counter() - clock
        while len(steps) < most and not (steps and answer[-1] in ends):
            clock = time.perf_counter()
            answer.append(self.feed(decoder, answer[-1:], len(prompt) + len(steps)))
            steps.append(time.perf_counter() - clock)
        return Generation(len(prompt), prefill, answer, steps)
