"""A model without a head, and what sentence-transformers makes of its states."""

import inspect
from collections.abc import Collection
from typing import Any

import transformers

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.encoders.sentences import SentenceHead
from xnnconfigs.hub.running.embeddings import Embedder
from xnnconfigs.hub.task import Blueprint, Model, Subject
from xnnconfigs.hub.tasks.auto import classes_in

# A model that takes two of these needs both, and its file would take only the first.
_CONTENTS = (
    *("input_ids", "pixel_values", "input_values", "input_features", "pixel_values_videos"),
    *("input_points", "input_boxes", "bbox", "visual_embeds", "visual_feats"),
)


def _is_one_tower(name: str) -> bool:
    """One tower of two, or an encoder without its decoder. No Auto class loads those."""
    return name.endswith(("WithProjection", "EncoderModel")) and hasattr(transformers, name)


def _dropped_inputs(model: Model) -> list[str]:
    parameters = inspect.signature(model.forward).parameters.values()
    named = [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    needed = [each.name for each in named if each.name in _CONTENTS or each.default is each.empty]
    return [name for name in needed if name not in (model.main_input_name, "attention_mask")]


class FeatureExtraction:
    name = "feature-extraction"
    loaded_as = Embedder
    accepted = staticmethod(modalities.accepted)

    def fits(self, classes: Collection[str]) -> bool:
        known = {name for entry in classes_in("MODEL_MAPPING_NAMES").values() for name in entry}
        return any(name in known or name == "AutoModel" or _is_one_tower(name) for name in classes)

    def loader(self, config: Any) -> str:
        return next(filter(_is_one_tower, config.architectures or ()), "AutoModel")

    def planned(self, subject: Subject) -> Blueprint:
        model, head = subject.model, SentenceHead.of(subject)
        if model.config.is_encoder_decoder:
            raise InputError("an encoder-decoder is exported with its language head only")
        if not head and (dropped := _dropped_inputs(model)):
            raise InputError(
                f"a {type(model).__name__} also takes {' and '.join(dropped)}, which a feature "
                "extractor's file would drop, and no task fits it"
            )
        if not head:
            return encoder.whole_model(subject)
        reads_text, limit = model.main_input_name == "input_ids", head.whole.max_seq_length
        modality = (
            modalities.text(subject, truncate_at=limit) if reads_text else modalities.of(subject)
        )
        return head.planned(subject, encoder.forward(subject, modality))


TASK = FeatureExtraction()
