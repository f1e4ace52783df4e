"""The special tokens of Whisper and its kin, as a checkpoint has saved them."""

from dataclasses import dataclass

from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.decoders import decoding
from xnnconfigs.hub.task import Model


def language_token(name: str, languages: dict[str, int]) -> int:
    """Takes a name, a code or a token's text, such as "hindi", "hi" or "<|hi|>"."""
    spelled = name.lower()
    code = TO_LANGUAGE_CODE.get(spelled, spelled)
    token = languages.get(spelled, languages.get(f"<|{code}|>"))
    if token is None:
        raise InputError(f"the model knows no language {name!r}")
    return token


@dataclass(frozen=True)
class Prompt:
    """A token that is 0 is not saved."""

    languages: dict[str, int]
    tasks: dict[str, int]
    language: int
    task: int
    no_timestamps: int

    @classmethod
    def of(cls, model: Model) -> "Prompt | None":
        """Returns None for a model of another kind."""
        settings = model.generation_config
        if (no_timestamps := getattr(settings, "no_timestamps_token_id", None)) is None:
            return None
        languages, tasks = (
            getattr(settings, name, None) or {} for name in ("lang_to_id", "task_to_id")
        )
        language, task = (getattr(settings, name, None) for name in ("language", "task"))
        if language or task:
            token = language_token(language, languages) if language else 0
            return cls(languages, tasks, token, tasks.get(task or "transcribe", 0), no_timestamps)
        forced = [token for _, token in decoding.setting(model, "forced_decoder_ids") or ()]
        saved = (
            next((token for token in forced if token in known.values()), 0)
            for known in (languages, tasks)
        )
        return cls(languages, tasks, next(saved), next(saved), no_timestamps)

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    @property
    def usual_task(self) -> int:
        return self.task or self.tasks.get("transcribe", 0)
