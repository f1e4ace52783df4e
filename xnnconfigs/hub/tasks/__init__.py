"""Which task a model is for, and how each task is loaded and exported."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import transformers
from transformers.models.auto import modeling_auto

from xnnconfigs.core.errors import InputError, unknown
from xnnconfigs.hub import encoders, seq2seq
from xnnconfigs.hub.plan import Blueprint, Subject
from xnnconfigs.hub.tasks import image_text_to_text, text_generation


@dataclass(frozen=True)
class Task:
    name: str
    loader: str  # One of transformers' Auto classes.
    table: str  # Its table of model classes.
    planned: Callable[[Subject], Blueprint]

    @property
    def classes(self) -> dict[str, list[str]]:
        """By model type."""
        table = getattr(modeling_auto, f"MODEL_{self.table}MAPPING_NAMES")
        return {kind: [entry] if isinstance(entry, str) else entry for kind, entry in table.items()}

    def knows(self, classes: Collection[str]) -> bool:
        names = (name for entry in self.classes.values() for name in entry)
        return self.loader in classes or any(name in classes for name in names)


def _task(
    name: str, head: str, table: str, planned: Callable[[Subject], Blueprint] = encoders.planned
) -> Task:
    return Task(name, f"AutoModelFor{head}", f"FOR_{table}_", planned)


# A class may be in several tables, and the first one counts.
TASKS = (
    _task("speech-to-text", "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", seq2seq.planned),
    _task("text-to-text", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", seq2seq.planned),
    _task(
        "image-text-to-text", "ImageTextToText", "IMAGE_TEXT_TO_TEXT", image_text_to_text.planned
    ),
    _task("text-generation", "CausalLM", "CAUSAL_LM", text_generation.planned),
    _task("fill-mask", "MaskedLM", "MASKED_LM"),
    _task("text-classification", "SequenceClassification", "SEQUENCE_CLASSIFICATION"),
    _task("token-classification", "TokenClassification", "TOKEN_CLASSIFICATION"),
    _task("question-answering", "QuestionAnswering", "QUESTION_ANSWERING"),
    _task("image-classification", "ImageClassification", "IMAGE_CLASSIFICATION"),
    _task("object-detection", "ObjectDetection", "OBJECT_DETECTION"),
    _task("semantic-segmentation", "SemanticSegmentation", "SEMANTIC_SEGMENTATION"),
    _task("universal-segmentation", "UniversalSegmentation", "UNIVERSAL_SEGMENTATION"),
    _task("depth-estimation", "DepthEstimation", "DEPTH_ESTIMATION"),
    _task("speech-ctc", "CTC", "CTC"),
    _task("audio-classification", "AudioClassification", "AUDIO_CLASSIFICATION"),
    _task(
        "text-image-matching",
        "ZeroShotImageClassification",
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        encoders.two_towers,
    ),
    Task("feature-extraction", "AutoModel", "", encoders.planned),
)
_UNSUPPORTED = (
    Task("text-to-speech", "AutoModelForTextToWaveform", "FOR_TEXT_TO_WAVEFORM_", encoders.planned),
)


def named(name: str) -> Task:
    by_name = {task.name: task for task in TASKS}
    if name not in by_name:
        raise InputError(f"{unknown('task', name, by_name)} The tasks are {', '.join(by_name)}.")
    return by_name[name]


def of(classes: list[str]) -> Task:
    """For the names of a model's class and its bases, or of the Auto classes that load it."""
    for task in (*TASKS[:-1], *_UNSUPPORTED, TASKS[-1]):
        if task.knows(classes) and task in _UNSUPPORTED:
            raise InputError(f"a {classes[0]} is for {task.name}, which is not exported")
        if task.knows(classes):
            return task
    if any(map(is_one_tower, classes)):
        return TASKS[-1]
    what = f"a {classes[0]} is for none of the tasks" if classes else "name the model's task, from"
    raise InputError(f"{what} that can be exported: {', '.join(task.name for task in TASKS)}")


def is_one_tower(name: str) -> bool:
    """One tower of two, or an encoder without its decoder. No Auto class loads those."""
    return name.endswith(("WithProjection", "EncoderModel")) and hasattr(transformers, name)


def of_model_type(model_type: str, has_labels: bool) -> Task:
    """For a checkpoint that names no class, as timm's do. Its type may have only one head."""
    heads = [task for task in TASKS[:-1] if model_type in task.classes]
    if len(heads) != 1:
        return of([])
    return heads[0] if has_labels else TASKS[-1]
