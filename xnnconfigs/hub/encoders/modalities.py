"""The inputs of an encoder: made-up ones up to its limits, and real ones."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from xnnconfigs.core.errors import InputError, warn
from xnnconfigs.core.split import Split
from xnnconfigs.hub.data import images, stand_ins
from xnnconfigs.hub.data.calibration_data import CalibrationData
from xnnconfigs.hub.data.sounds import SHORTEST_SECONDS, Listener
from xnnconfigs.hub.task import (
    Accepted,
    Model,
    Subject,
    known_positions,
    noise,
    sharing_weights,
    text_limits,
    tokens,
)

Inputs = dict[str, torch.Tensor]
_LENGTH, _LONGEST, _IMAGES = 512, 2048, 4
_NO_LIMIT = 10**9  # A tokenizer without one names a huge number.
_LARGE_IMAGE = 512 * 512
_CHECKED_SECONDS = 8
_SEEN, _UNSEEN = 96, 64
_ANY_SIDE = 32, 512  # For a dense model that names no size.


@dataclass(frozen=True)
class Modality:
    kind: str  # Of the calibration data that it reads.
    honours: tuple[str, ...]
    examples: list[Inputs]  # The first is traced.
    bounds: dict[int, int]
    real: Callable[[CalibrationData], Split[Inputs]]
    constants: dict[str, int] = field(default_factory=dict)
    least: int = 1
    preprocessing: dict[str, Any] = field(default_factory=dict)
    masked_frames: int = 0
    """How many last frames of a sound the method drops, since the extractor always masks them."""

    def mapped(self, change: Callable[[Inputs], Inputs]) -> "Modality":
        examples = [change(x) for x in self.examples]
        return replace(self, examples=examples, real=lambda given: self.real(given).map(change))


def of(subject: Subject) -> Modality:
    by_input: dict[str, Callable[[Subject], Modality]]
    by_input = {"input_ids": text, "pixel_values": pictures}
    return by_input.get(subject.model.main_input_name, sound)(subject)


def accepted(subject: Subject) -> Accepted:
    name = subject.model.main_input_name
    if name == "input_ids":
        return Accepted(("capacity", "batch"), ["texts"])
    if name == "pixel_values":
        return Accepted(("batch", "image_size"), ["pictures"])
    return Accepted(Listener(subject).honours, ["sounds"])


def text(
    subject: Subject, model: Model = None, has_types: bool = False, truncate_at: int | None = None
) -> Modality:
    """`model` is the part that reads text. `truncate_at` is where its own library cuts a text."""
    model, batch = model or subject.model, subject.sizes.batch or 1
    capacity = _within_one_mode(subject, model, text_capacity(subject, model, truncate_at))

    def made_up(rows: int, length: int) -> Inputs:
        ids, mask = tokens(model, rows, length), torch.ones(rows, length, dtype=torch.long)
        mask[-1, max(length - 2, 1) :] = 0
        end = getattr(model.config, "eos_token_id", None)
        if model.config.is_encoder_decoder and isinstance(end, int):  # Its head reads that token.
            ids = ids.masked_fill(ids == end, end + 1).scatter(1, mask.sum(1, True) - 1, end)
        types = (torch.arange(length) > length // 2).long().repeat(rows, 1)
        return {"input_ids": ids, "attention_mask": mask} | (
            {"token_type_ids": types} if has_types else {}
        )

    def tokenized(passage: str) -> Inputs:
        found = subject.tokenizer(
            passage, truncation=True, max_length=capacity, return_tensors="pt"
        )
        ids = found.input_ids
        types = {"token_type_ids": torch.zeros_like(ids)} if has_types else {}
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **types}

    def real(given: CalibrationData) -> Split[Inputs]:
        lines = stand_ins.sentences(given, bool(subject.tokenizer))
        if not subject.tokenizer:
            texts = [made_up(1, min(capacity, n)) for n in range(12, 20)]
            return lines.with_samples([], texts)
        rows = model.get_input_embeddings().num_embeddings
        found = lines.at_most(_SEEN, _UNSEEN).map(tokenized)
        return found.flat_map(
            lambda x: [x] * bool(x["input_ids"].numel() and x["input_ids"].max() < rows)
        )

    examples = [made_up(min(batch, 2), 7), made_up(1, capacity), made_up(batch, min(capacity, 20))]
    limits = {"get_max_seq_len": capacity, "get_max_batch_size": batch}
    bounds, described = {0: batch, 1: capacity}, {"text": text_limits(capacity, truncate_at)}
    return Modality("texts", ("capacity", "batch"), examples, bounds, real, limits, 1, described)


def text_capacity(subject: Subject, model: Model, read: int | None = None) -> int:
    """Returns the user's, or else as many tokens as the checkpoint's own library reads."""
    known = known_positions(model)
    return subject.sizes.positions(
        known, min(read or tokenizer_limit(subject) or known or _LENGTH, _LONGEST)
    )


def tokenizer_limit(subject: Subject) -> int | None:
    named = getattr(subject.tokenizer, "model_max_length", math.inf)
    return int(named) if named < _NO_LIMIT else None


def takes_token_types(subject: Subject) -> bool:
    """Whether the model tells the two texts of a pair apart, and its tokenizer does not say no."""
    model, tokenizer = subject.model, subject.tokenizer
    is_taken = "token_type_ids" in inspect.signature(model.forward).parameters
    is_given = not tokenizer or "token_type_ids" in tokenizer.model_input_names
    return is_taken and is_given and (getattr(model.config, "type_vocab_size", 0) or 0) > 1


def _within_one_mode(subject: Subject, model: Model, capacity: int) -> int:
    """Some models set themselves to another algorithm on a short input. A file holds only one."""

    def changes(length: int) -> dict[str, object]:
        probe = sharing_weights(model)
        before = _switches(probe)
        probe(input_ids=tokens(model, 1, length))
        return {name: now for name, now in _switches(probe).items() if before.get(name, now) != now}

    if model.config.is_encoder_decoder or not (short := changes(7)) or changes(capacity) == short:
        return capacity
    low, high = 7, capacity
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if changes(middle) == short else (low, middle)
    name, value = next(iter(short.items()))
    reason = f"the model sets its {name} to {value!r} only for up to {low} tokens"
    if subject.sizes.capacity:
        raise InputError(
            f"{reason}, and a file holds one algorithm. Pass --capacity {low} or less."
        )
    warn(f"The capacity is {low}, since {reason}.")
    return low


def _switches(model: Model) -> dict[str, object]:
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, str) and not name.startswith("_")
    }


def pictures(subject: Subject, may_vary: bool = False, usual_batch: int = _IMAGES) -> Modality:
    """With `may_vary`, the file takes each size that the processor makes, or else any."""
    channels, height, width = images.shape_of(subject)
    batch = subject.sizes.batch or (1 if height * width > _LARGE_IMAGE else usual_batch)
    made = images.varying_sizes(subject) if may_vary else []
    varies = bool(made) or (may_vary and images.has_no_size(subject))

    def real(given: CalibrationData) -> Split[Inputs]:
        found = given.split("pictures", stand_ins.pictures).at_most(_SEEN, _UNSEEN)
        largest = max(map(max, made), default=0)
        return found.map(lambda x: {"pixel_values": images.pixels_of(subject, x, largest)})

    def made_up(*shapes: tuple[int, int, int]) -> list[Inputs]:
        return [{"pixel_values": noise(subject.model, n, channels, *sides)} for n, *sides in shapes]

    counts, (least, most) = (min(batch, 2), 1, batch), _ANY_SIDE
    limits = {"get_image_height": height, "get_image_width": width, "get_max_batch_size": batch}
    described = {"image": images.preprocessing(subject, varies)}
    if made:
        examples, most = (
            made_up(*((n, *size) for n, size in zip(counts, made, strict=True))),
            max(map(max, made)),
        )
    elif varies:
        examples = made_up(
            (counts[0], 3 * least, 5 * least), (1, least, least), (batch, 2 * least + 5, most)
        )
        try:
            subject.model(**examples[-1])
        except RuntimeError:  # It takes only multiples of its stride.
            examples[-1:] = made_up((batch, 2 * least, most))
        limits |= {"get_image_height": most, "get_image_width": most}
    else:
        examples, least = made_up(*((n, height, width) for n in dict.fromkeys(counts))), 1
    bounds = {0: batch} | ({2: most, 3: most} if varies else {})
    return Modality(
        "pictures", ("batch", "image_size"), examples, bounds, real, limits, least, described
    )


def sound(subject: Subject) -> Modality:
    listener = Listener(subject)
    name, bounds = listener.name, listener.bounds

    def real(given: CalibrationData) -> Split[Inputs]:
        found = given.split("sounds", stand_ins.sounds).at_most(_SEEN, _UNSEEN)
        return found.map(lambda each: {name: listener.input_of(each)})

    lengths = (0.9, SHORTEST_SECONDS, min(listener.seconds, _CHECKED_SECONDS)) if bounds else (1,)
    examples = [{name: listener.example(seconds)} for seconds in lengths]
    least = examples[1][name].shape[min(bounds)] if bounds else 1
    limits = {"get_sample_rate": listener.rate, "get_max_seconds": listener.seconds}
    described, masked = {"audio": listener.preprocessing}, min(listener.masked_frames)
    return Modality(
        "sounds", listener.honours, examples, bounds, real, limits, least, described, masked
    )


def with_frame_mask(sound: Modality) -> Modality:
    """For a method that takes the feature extractor's attention mask beside the features."""

    def masked(inputs: Inputs) -> Inputs:
        (frames,) = inputs.values()
        mask = torch.ones(frames.shape[:2], dtype=torch.long)
        mask[:, -1] = frames.shape[1] % 2  # So that calls with and without padding are checked.
        return inputs | {"attention_mask": mask}

    return replace(sound.mapped(masked), masked_frames=0)
