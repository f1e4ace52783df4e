"""Pose estimators, which give a heatmap for each keypoint of a person in a box."""

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.encoders import encoder, modalities
from xnnconfigs.hub.encoders.modalities import Inputs
from xnnconfigs.hub.running import usage
from xnnconfigs.hub.task import Blueprint, Model, Subject
from xnnconfigs.hub.tasks.auto import AutoTask

_POSES = """
from types import SimpleNamespace
# One [left, top, width, height] for each person, from a detector. Here it is the whole picture.
boxes = [[0, 0, *image.size]]
crops = processor(images=image, boxes=[boxes], return_tensors="pt")["pixel_values"].contiguous()
forward = program.load_method("forward")
{experts}heatmaps = torch.cat([forward.execute([crop{more}])[0].clone() for crop in crops.split(1)])
outputs = SimpleNamespace(heatmaps=heatmaps)
poses, = processor.post_process_pose_estimation(outputs, boxes=[boxes])"""
_EXPERTS = "dataset = torch.tensor([0])  # The expert for COCO's keypoints.\n"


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
    code = _POSES.format(experts=_EXPERTS * (experts > 1), more=", dataset" * (experts > 1))
    method = encoder.Encoder("forward", modality, heatmaps, ["heatmaps"])
    return encoder.blueprint_of(subject, [method], usage.load(subject) + code)


TASK = AutoTask("keypoint-detection", "PoseEstimation", "POSE_ESTIMATION", planned)
