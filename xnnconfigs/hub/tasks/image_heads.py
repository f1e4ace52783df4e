"""Image encoders with a head: classes, boxes, or a value for each pixel."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from xnnconfigs.hub.data import images
from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.running.pictures import (
    DepthEstimator,
    ImageClassifier,
    ObjectDetector,
    Segmenter,
)
from xnnconfigs.hub.task import Blueprint, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def _dense(subject: Subject) -> Blueprint:
    """If the processor keeps a picture's ratio, the file takes each size that it makes."""
    varying = modalities.pictures(subject, may_vary=True)
    if not images.varying_sizes(subject):
        return encoder.whole_model(subject, varying)
    with suppress(RuntimeError, ValueError, AssertionError):  # The model's code may fix the size.
        plan = encoder.whole_model(subject, varying)
        square = plan.trials[1]
        traced = plan.programs["forward"].module()(*square.call.inputs)
        if [x.shape for x in traced] == [x.shape for x in square.wanted]:
            return replace(plan, fallback=partial(_stretching, subject))
    return _stretching(subject)


def _stretching(subject: Subject) -> Blueprint:
    plan, (_, height, width) = encoder.whole_model(subject), images.shape_of(subject)
    plan.notes.append(
        f"The file takes only {height} x {width} pixels, since the model cannot be exported for "
        "varying sizes. Its processor keeps a picture's ratio, so "
        "stretched pictures give other results."
    )
    return plan


TASKS = (
    AutoTask(
        "image-classification",
        "ImageClassification",
        "IMAGE_CLASSIFICATION",
        encoder.whole_model,
        ImageClassifier,
    ),
    AutoTask("object-detection", "ObjectDetection", "OBJECT_DETECTION", _dense, ObjectDetector),
    AutoTask(
        "semantic-segmentation", "SemanticSegmentation", "SEMANTIC_SEGMENTATION", _dense, Segmenter
    ),
    AutoTask(
        "universal-segmentation",
        "UniversalSegmentation",
        "UNIVERSAL_SEGMENTATION",
        _dense,
        Segmenter,
    ),
    AutoTask("depth-estimation", "DepthEstimation", "DEPTH_ESTIMATION", _dense, DepthEstimator),
)
