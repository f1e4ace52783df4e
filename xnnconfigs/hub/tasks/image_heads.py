"""Image encoders with a head: classes, boxes, or a value for each pixel."""

from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def _dense(subject: Subject) -> Blueprint:
    return encoder.whole_model(subject, modalities.pictures(subject, may_vary=True))


TASKS = (
    AutoTask(
        "image-classification", "ImageClassification", "IMAGE_CLASSIFICATION", encoder.whole_model
    ),
    AutoTask("object-detection", "ObjectDetection", "OBJECT_DETECTION", _dense),
    AutoTask("semantic-segmentation", "SemanticSegmentation", "SEMANTIC_SEGMENTATION", _dense),
    AutoTask("universal-segmentation", "UniversalSegmentation", "UNIVERSAL_SEGMENTATION", _dense),
    AutoTask("depth-estimation", "DepthEstimation", "DEPTH_ESTIMATION", _dense),
)
