"""The lines that calibrate and check a model that reads one sentence or paragraph at a time."""

from dataclasses import dataclass

from xnnconfigs.hub import stand_ins
from xnnconfigs.hub.calibration_data import CalibrationData, passages


@dataclass(frozen=True)
class SampleTexts:
    source: str
    seen: list[str]
    unseen: list[str]

    @classmethod
    def of(cls, data: CalibrationData, has_tokenizer: bool) -> "SampleTexts":
        """The user's, or else ours. Without a tokenizer, random tokens must stand for them."""
        data.require_tokenizer(has_tokenizer)
        ours = "built-in sentences" if has_tokenizer else "random tokens"
        seen, unseen = CalibrationData(passages(data.texts) or stand_ins.texts()).split("texts")
        return cls("your text" if data.texts else ours, seen, unseen)
