"""Encoders and classifiers of text, images and sound. Each method returns the model's tensors."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from xnnconfigs.analysis.outputs import Meaning
from xnnconfigs.checking.trials import Trial
from xnnconfigs.core.errors import InputError, warn
from xnnconfigs.hub import encoder_inputs, usage
from xnnconfigs.hub.calibration_data import CalibrationData
from xnnconfigs.hub.encoder_inputs import Inputs, Modality
from xnnconfigs.hub.plan import Blueprint, Method, Progress, RealInputs, Subject, Tensors, traced
from xnnconfigs.runtime.calls import Call

Outputs = dict[str, torch.Tensor]
_PAIR_TASKS = ("text-classification", "question-answering", "token-classification")
_KINDS = {"input_ids": "texts", "pixel_values": "pictures"}


@dataclass(frozen=True)
class Encoder:
    """One method of the file."""

    name: str
    modality: Modality
    run: Callable[[Any, Inputs], Outputs]
    head: torch.nn.Module | None = None

    @property
    def inputs(self) -> list[str]:
        return list(self.modality.examples[0])

    def call(self, model: Any, *inputs: torch.Tensor) -> Tensors:
        return tuple(self.run(model, dict(zip(self.inputs, inputs, strict=True))).values())

    def trial(self, model: Any, inputs: Inputs, is_real: bool = False) -> Trial:
        outputs, call = self.run(model, inputs), Call(list(inputs.values()), self.name)
        label = f"{self.name} of shape {list(call.inputs[0].shape)}"
        meanings = [_meaning(name, x) for name, x in outputs.items()]
        return Trial(label, call, list(outputs.values()), not is_real, is_real, meanings)


def _meaning(name: str, x: torch.Tensor) -> Meaning | None:
    if not x.is_floating_point():
        return None
    if name.endswith("logits") and x.dim() in (2, 3) and x.shape[-1] > 1:
        return Meaning.CLASSES if x.dim() == 2 else Meaning.LOGITS
    is_embedding = name.endswith(("hidden_state", "pooler_output", "embeds", "embedding"))
    return Meaning.EMBEDDING if is_embedding and x.dim() in (2, 3) else Meaning.SIGNAL


def _tensors(model: Any, inputs: Inputs) -> Outputs:
    takes_cache = "use_cache" in inspect.signature(model.forward).parameters
    found = model(**inputs, **({"use_cache": False} if takes_cache else {}), return_dict=True)
    return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


def planned(subject: Subject) -> Blueprint:
    model = subject.model
    if model.config.is_encoder_decoder and subject.task == "feature-extraction":
        raise InputError("an encoder-decoder is exported with its language head only")
    reads_pairs = subject.task in _PAIR_TASKS and encoder_inputs.takes_token_types(subject)
    is_for_pairs = reads_pairs and _is_for_pairs(subject)
    pairs = encoder_inputs.text(subject, has_types=True) if reads_pairs else None
    modality = pairs if pairs and is_for_pairs else encoder_inputs.of(subject)
    names = _trained_outputs(subject, modality.examples[0])

    def run(model: Any, inputs: Inputs) -> Outputs:
        return {name: x for name, x in _tensors(model, inputs).items() if name in names}

    encoders = [Encoder("forward", modality, run)]
    if pairs and not is_for_pairs:
        encoders.append(Encoder("forward_pair", pairs, run))
    if head := subject.sentence_head:
        encoders.append(Encoder("sentence_embedding", modality, partial(_pooled, head), head))
    shown, results = encoders[-1], ["embeddings"] if head else names
    return _plan(subject, encoders, usage.encoder(subject, shown.name, shown.inputs, results))


def _is_for_pairs(subject: Subject) -> bool:
    """Then `forward` takes the token types. Otherwise a second method does."""
    if subject.tokenizer:
        return subject.task != "token-classification"
    return subject.task == "text-classification" and subject.model.config.num_labels == 1


def _pooled(head: torch.nn.Module, model: Any, inputs: Inputs) -> Outputs:
    states = _tensors(model, inputs)["last_hidden_state"]
    features = head({"token_embeddings": states, **inputs})
    return {"sentence_embedding": features["sentence_embedding"]}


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


def two_towers(subject: Subject) -> Blueprint:
    """A text and an image that belong together get unit vectors with a large dot product."""

    def embedded(tower: str, model: Any, inputs: Inputs) -> Outputs:
        features = getattr(model, f"get_{tower}_features")(**inputs).pooler_output
        return {f"{tower}_embeds": F.normalize(features, dim=-1)}

    model = subject.model
    words = encoder_inputs.text(subject, model.text_model)
    encoders = [
        Encoder("text_encoder", words, partial(embedded, "text")),
        Encoder("vision_encoder", encoder_inputs.pictures(subject), partial(embedded, "image")),
    ]
    plan = _plan(subject, encoders, usage.two_towers(subject))
    if hasattr(model, "logit_scale"):
        plan.constants["get_logit_scale"] = model.logit_scale.exp().item()
    return plan


def _plan(subject: Subject, encoders: Sequence[Encoder], code: str) -> Blueprint:
    model, programs, trials = subject.model, {}, []
    limits: dict[str, int] = {}
    for each in encoders:
        modality = each.modality
        trials += [each.trial(model, example) for example in modality.examples]
        inputs, method = tuple(modality.examples[0].values()), Method(model, each.call, each.head)
        programs[each.name] = traced(
            method, inputs, [modality.bounds] * len(inputs), modality.least
        )
        limits = modality.constants | limits

    def real_inputs(data: CalibrationData, is_thorough: bool, progress: Progress) -> RealInputs:
        data.require(*(_KINDS.get(each.inputs[0], "sounds") for each in encoders))
        real = {each.name: each.modality.real(data) for each in encoders}
        return RealInputs(
            " and ".join(dict.fromkeys(found.source for found in real.values())),
            {name: [tuple(x.values()) for x in found.seen] for name, found in real.items()},
            [
                each.trial(model, x, is_real=True)
                for each in encoders
                for x in real[each.name].unseen
            ],
        )

    return Blueprint(
        programs, trials, real_inputs, code, limits, most_tokens=limits.get("get_max_seq_len")
    )
