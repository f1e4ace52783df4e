"""Sound encoders with a head: a letter for each frame, or a class for the whole."""

from dataclasses import replace

from xnnconfigs.hub.encoders import encoder
from xnnconfigs.hub.running.sounds import AudioClassifier, CtcTranscriber
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def _letters(subject: Subject) -> Blueprint:
    return replace(encoder.whole_model(subject), reads_text=False)


TASKS = (
    AutoTask("speech-ctc", "CTC", "CTC", _letters, CtcTranscriber),
    AutoTask(
        "audio-classification",
        "AudioClassification",
        "AUDIO_CLASSIFICATION",
        encoder.whole_model,
        AudioClassifier,
    ),
)
