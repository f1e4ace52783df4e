"""The parts of a transformers processor. A checkpoint has one of them alone, or several in one."""

from typing import Any

# AutoProcessor gives up on some that the others load, such as timm's.
AUTO_CLASSES = ("AutoProcessor", "AutoImageProcessor", "AutoFeatureExtractor")


def tokenizer_of(processor: Any) -> Any:
    found = getattr(processor, "tokenizer", processor)
    return found if hasattr(found, "convert_ids_to_tokens") else None


def image_processor_of(processor: Any) -> Any:
    found = getattr(processor, "image_processor", processor)
    return found if "pixel_values" in getattr(found, "model_input_names", ()) else None


def feature_extractor_of(processor: Any) -> Any:
    found = getattr(processor, "feature_extractor", processor)
    return found if hasattr(found, "sampling_rate") else None
