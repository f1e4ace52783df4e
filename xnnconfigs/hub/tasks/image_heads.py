"""Image encoders with a head: classes, boxes, or a value for each pixel."""

from xnnconfigs.hub import encoder_inputs, encoders
from xnnconfigs.hub.plan import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def _dense(subject: Subject) -> Blueprint:
    return encoders.whole_model(subject, encoder_inputs.pictures(subject, may_vary=True))


TASKS = (
    AutoTask(
        "image-classification", "ImageClassification", "IMAGE_CLASSIFICATION", encoders.whole_model
    ),
    AutoTask("object-detection", "ObjectDetection", "OBJECT_DETECTION", _dense),
    AutoTask("semantic-segmentation", "SemanticSegmentation", "SEMANTIC_SEGMENTATION", _dense),
    AutoTask("universal-segmentation", "UniversalSegmentation", "UNIVERSAL_SEGMENTATION", _dense),
    AutoTask("depth-estimation", "DepthEstimation", "DEPTH_ESTIMATION", _dense),
)
