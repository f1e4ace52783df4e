"""Pose estimators, which give a heatmap for each keypoint of a person in a box."""

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.encoders.modalities import Inputs
from xnnconfigs.hub.running.pictures import PoseEstimator
from xnnconfigs.hub.task import Blueprint, Model, Subject
from xnnconfigs.hub.tasks.auto import AutoTask


def planned(subject: Subject) -> Blueprint:
    backbone = getattr(subject.model.config, "backbone_config", None)
    experts, pictures = getattr(backbone, "num_experts", 1), modalities.pictures(subject)
    if subject.sizes.image_size not in (None, tuple(getattr(backbone, "image_size", ()))):
        raise InputError("a pose model's heatmaps fit one image size, so it takes no other")

    def with_dataset(inputs: Inputs) -> Inputs:
        return inputs | {"dataset_index": torch.arange(len(inputs["pixel_values"])) % experts}

    def heatmaps(model: Model, inputs: Inputs) -> encoder.Outputs:
        return {"heatmaps": model(**inputs).heatmaps}

    modality = pictures.mapped(with_dataset) if experts > 1 else pictures
    return encoder.blueprint_of(
        subject, [encoder.Encoder("forward", modality, heatmaps, ["heatmaps"])]
    )


TASK = AutoTask("keypoint-detection", "PoseEstimation", "POSE_ESTIMATION", planned, PoseEstimator)
