"""Encoders and classifiers of text, images and sound. Each method returns the model's tensors."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking import difference
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import warn
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.sounds import Listener
from xnnconfigs.hub.encoders import modalities
from xnnconfigs.hub.encoders.modalities import Inputs, Modality
from xnnconfigs.hub.task import (
    Blueprint,
    Model,
    ModelCall,
    Subject,
    Tensors,
    reading_pixels,
    trace,
    trial,
)
from xnnconfigs.runtime.signature import Names

Outputs = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Encoder:
    """One method of the file."""

    name: str
    modality: Modality
    run: Callable[[Model, Inputs], Outputs]
    outputs: Sequence[str]
    head: torch.nn.Module | None = None

    @property
    def inputs(self) -> list[str]:
        return list(self.modality.examples[0])

    def call(self, model: Model, *inputs: torch.Tensor) -> Tensors:
        return tuple(self.run(model, dict(zip(self.inputs, inputs, strict=True))).values())

    def trial(self, model: Model, inputs: Inputs) -> Trial:
        outputs = self.run(model, inputs)
        found = trial(self.name, list(inputs.values()), list(outputs.values()))
        meanings = [_meaning(name, x) for name, x in outputs.items()]
        return replace(found, meanings=meanings)


def _meaning(name: str, x: torch.Tensor) -> Meaning | None:
    if not x.is_floating_point():
        return None
    if name.endswith("logits") and x.dim() in (2, 3) and x.shape[-1] > 1:
        return Meaning.CLASSES if x.dim() == 2 else Meaning.LOGITS
    is_embedding = name.endswith(("hidden_state", "pooler_output", "embeds", "embeddings"))
    return Meaning.EMBEDDING if is_embedding and x.dim() in (2, 3) else Meaning.SIGNAL


def _tensors(model: Model, inputs: Inputs) -> Outputs:
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    found = model(**inputs, **({"use_cache": False} if takes_cache else {}), return_dict=True)
    return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


def whole_model(subject: Subject, modality: Modality | None = None) -> Blueprint:
    """A file whose one method is the model's `forward`."""
    method = forward(subject, modality or modalities.of(subject))
    if method.modality.kind != "sounds" or len(Listener(subject).masked_frames) == 1:
        return blueprint_of(subject, [method])
    masked = replace(
        forward(subject, modalities.with_frame_mask(method.modality)), name="forward_masked"
    )
    return blueprint_of(subject, [method, masked])


def forward(subject: Subject, modality: Modality) -> Encoder:
    names, masked = _trained_outputs(subject, modality.examples[0]), modality.masked_frames
    drops = bool(masked) and _dropping_equals_masking(subject.model, modality)

    def run(model: Model, inputs: Inputs) -> Outputs:
        if masked:
            inputs = _without_last(inputs, masked) if drops else _with_last_masked(inputs, masked)
        return {name: x for name, x in _tensors(model, inputs).items() if name in names}

    return Encoder("forward", modality, run, names)


def _without_last(inputs: Inputs, count: int) -> Inputs:
    return {name: x[:, :-count] for name, x in inputs.items()}


def _with_last_masked(inputs: Inputs, count: int) -> Inputs:
    (frames,) = inputs.values()
    return inputs | {
        "attention_mask": (torch.arange(frames.shape[1]) < frames.shape[1] - count).long()[None]
    }


def _dropping_equals_masking(model: Model, sound: Modality) -> bool:
    """Dropping is better, since the outputs then have no rows that an app must know to skip."""
    for inputs in sound.examples[:2]:
        dropped, masked = (
            next(iter(_tensors(model, change(inputs, sound.masked_frames)).values()))
            for change in (_without_last, _with_last_masked)
        )
        tolerance = difference.whole_model_tolerance(model.dtype)
        if difference.difference([dropped], [masked[:, : dropped.shape[1]]], tolerance).problem:
            return False
    return True


def _trained_outputs(subject: Subject, example: Inputs) -> list[str]:
    """Without those last ones that need weights which the checkpoint lacks, such as a pooler's."""
    with _poisoned(subject):
        outputs = _tensors(subject.model, example)
    names = list(outputs)
    while subject.missing_weights and len(names) > 1 and outputs[names[-1]].isnan().any():
        warn(f"The file has no output {names.pop()}, since the checkpoint lacks its weights.")
    return names


@contextmanager
def _poisoned(subject: Subject) -> Iterator[None]:
    named = subject.model.named_parameters()
    random = {x: x.data for name, x in named if name in subject.missing_weights}
    for weight, data in random.items():
        weight.data = data * torch.nan
    try:
        yield
    finally:
        for weight, data in random.items():
            weight.data = data


def blueprint_of(subject: Subject, encoders: Sequence[Encoder]) -> Blueprint:
    model, programs, trials = subject.model, {}, []
    limits: dict[str, int] = {}
    for each in encoders:
        modality = each.modality
        trials += [each.trial(model, example) for example in modality.examples]
        inputs, method = (
            tuple(modality.examples[0].values()),
            ModelCall(model, each.call, each.head),
        )
        bounds = [
            {axis: n for axis, n in modality.bounds.items() if axis < x.dim()} for x in inputs
        ]
        programs[each.name] = trace(method, inputs, bounds, modality.least)
        if modality.kind == "pictures":
            reading_pixels(programs[each.name])
        limits = modality.constants | limits

    def real_inputs(data: CalibrationData) -> Split[Trial]:
        data.require(*(each.modality.kind for each in encoders))
        real = {each: each.modality.real(data) for each in encoders}
        return Split(
            [trial(e.name, list(x.values())) for e in encoders for x in real[e].calibration],
            [e.trial(model, x) for e in encoders for x in real[e].held_out],
            " and ".join(dict.fromkeys(found.source for found in real.values())),
            any(found.is_synthetic for found in real.values()),
            any(found.has_calibrated for found in real.values()),
        )

    honours = {name for each in encoders for name in each.modality.honours}
    most_tokens = limits.get("get_max_seq_len")
    return Blueprint(
        programs,
        trials,
        honours=honours,
        constants=limits,
        real_inputs=real_inputs,
        most_tokens=most_tokens,
        names={each.name: Names(each.inputs, each.outputs) for each in encoders},
        preprocessing={k: v for each in encoders for k, v in each.modality.preprocessing.items()},
    )
