"""The multiple-choice task: which of several answers fits a question best."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch.export import Dim

import xnnconfigs
from xnnconfigs import hub
from xnnconfigs.errors import InputError

_CAPACITY, _CHOICES = 128, 8
_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class _Scores(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> torch.Tensor:
        given = zip(_INPUTS, (input_ids, attention_mask, token_type_ids), strict=True)
        return self.model(**{name: x[None] for name, x in given}).logits


def _encode(
    tokenizer: Any, question: str, choices: list[str], capacity: int | None = None
) -> list[torch.Tensor]:
    settings = {"padding": True, "truncation": bool(capacity), "max_length": capacity}
    found = tokenizer([question] * len(choices), choices, return_tensors="pt", **settings)
    return [found.get(name, torch.zeros_like(found.input_ids)) for name in _INPUTS]


class Chooser(hub.LoadedModel):
    """Returns each answer's probability."""

    example = '"Which one is wet?", "A stone", "Water"'

    def __call__(self, question: str, *choices: str) -> dict[str, float]:
        (logits,) = self.run("forward", *_encode(self.tokenizer, question, list(choices)))
        return dict(zip(choices, logits[0].softmax(0).tolist(), strict=True))


class MultipleChoice:
    name = "multiple-choice"
    loaded_as = Chooser

    def fits(self, classes: Collection[str]) -> bool:
        return any(name.endswith("ForMultipleChoice") for name in classes)

    def loader(self, config: Any) -> str:
        return "AutoModelForMultipleChoice"

    def planned(self, subject: hub.Subject) -> hub.Blueprint:
        if not subject.tokenizer:
            raise InputError("the task multiple-choice needs the model's tokenizer")
        capacity, most = subject.sizes.capacity or _CAPACITY, subject.sizes.batch or _CHOICES
        scores = _Scores(subject.model)

        def trial(line: str) -> hub.Trial:
            question, *choices = line.split("\t")
            inputs = _encode(subject.tokenizer, question, choices[:most] or [""], capacity)
            return hub.trial("forward", inputs, [scores(*inputs)])

        trials = [trial("Which one?\tThis one\tThat"), trial("a " * capacity + "\tb" * most)]
        axes = {0: Dim.DYNAMIC(min=1, max=max(most, 3)), 1: Dim.DYNAMIC(max=capacity)}
        program = torch.export.export(
            scores, tuple(trials[0].call.inputs), dynamic_shapes=[axes] * 3
        )
        return hub.Blueprint(
            {"forward": program},
            trials,
            honours=["capacity", "batch"],
            real_inputs=partial(_real_inputs, trial, trials),
        )


def _real_inputs(
    trial: Any, made_up: list[hub.Trial], data: hub.CalibrationData
) -> hub.Split[hub.Trial]:
    data.require("texts")
    if not data.texts:
        return hub.Split([], made_up, "made-up questions", is_synthetic=True)
    return data.split("texts").at_most(96, 32).map(trial)


@xnnconfigs.hookimpl
def xnnconfigs_tasks() -> list[hub.Task]:
    return [MultipleChoice()]
