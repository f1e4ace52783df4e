"""Encoders and classifiers of text, images and sound. Each method returns the model's tensors."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.trial import Trial
from xnnconfigs.core.errors import warn
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.encoders import modalities
from xnnconfigs.hub.encoders.modalities import Inputs, Modality
from xnnconfigs.hub.running import usage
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

Outputs = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Encoder:
    """One method of the file."""

    name: str
    modality: Modality
    run: Callable[[Model, Inputs], Outputs]
    outputs: Sequence[str] = ()  # Their names in the printed code.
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

    def usage(self, subject: Subject, shows_pair: bool = False, before: str = "") -> str:
        lines = before + usage.prepared(subject, self.inputs, shows_pair)
        call = usage.call(self.name, self.inputs, self.outputs, self.modality.bounds.get(0, 1))
        return "\n".join([usage.load(subject), lines, call])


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
    return blueprint_of(subject, [method], method.usage(subject))


def forward(subject: Subject, modality: Modality) -> Encoder:
    names = _trained_outputs(subject, modality.examples[0])

    def run(model: Model, inputs: Inputs) -> Outputs:
        return {name: x for name, x in _tensors(model, inputs).items() if name in names}

    return Encoder("forward", modality, run, names)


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


def blueprint_of(subject: Subject, encoders: Sequence[Encoder], code: str) -> Blueprint:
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
    return Blueprint(programs, trials, code, honours, limits, real_inputs, most_tokens=most_tokens)
