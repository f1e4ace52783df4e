"""Sound encoders with a head: a letter for each frame, or a class for the whole."""

from xnnconfigs.hub.encoders import encoder
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_TRANSCRIPT = """
answer = processor.batch_decode(logits.argmax(-1))[0]
print(answer)"""


def _letters(subject: Subject) -> Blueprint:
    plan = encoder.whole_model(subject)
    plan.usage += _TRANSCRIPT
    plan.reads_text = False
    return plan


TASKS = (
    AutoTask("speech-ctc", "CTC", "CTC", _letters),
    AutoTask(
        "audio-classification", "AudioClassification", "AUDIO_CLASSIFICATION", encoder.whole_model
    ),
)
