"""Runs the vision models. The results have the form of transformers' pipelines."""

from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from transformers import BatchFeature

from xnnconfigs.core.errors import InputError
from xnnconfigs.hub.data import media
from xnnconfigs.hub.processors import image_processor_of
from xnnconfigs.hub.running import inputs, labels
from xnnconfigs.hub.running.labels import Label
from xnnconfigs.hub.running.model import LoadedModel

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Detection(Label):
    box: dict[str, int]


class LabelledMask(TypedDict):
    label: str | None
    score: float | None
    mask: Image.Image


class Depth(TypedDict):
    predicted_depth: torch.Tensor
    depth: Image.Image


class _VisionModel(LoadedModel):
    example = "image=image"

    def _seen(self, picture: Image.Image) -> BatchFeature:
        return BatchFeature(
            self.run_named("forward", {"pixel_values": inputs.pixels(self, picture)})
        )

    @property
    def _reader(self) -> Any:
        """The image processor, which reads the model's outputs."""
        if (found := image_processor_of(self.processor)) is None:
            raise InputError("The model came with no image processor. Give pixels to `run`.")
        return found


class ImageClassifier(_VisionModel):
    """Returns a picture's best labels."""

    def __call__(self, image: media.Picture, *, top_k: int | None = 5) -> list[Label]:
        return labels.best(self.manifest, self._seen(media.picture_from(image)).logits[0], top_k)


class ObjectDetector(_VisionModel):
    """Returns the objects whose score is over the threshold, with their boxes in pixels."""

    def __call__(self, image: media.Picture, *, threshold: float = 0.5) -> list[Detection]:
        picture = media.picture_from(image)
        sizes = torch.tensor([picture.size[::-1]])
        (found,) = self._reader.post_process_object_detection(self._seen(picture), threshold, sizes)
        return [
            Detection(
                label=self.manifest.labels[label],
                score=float(score),
                box=dict(zip(_CORNERS, box.int().tolist(), strict=True)),
            )
            for score, label, box in zip(
                found["scores"], found["labels"], found["boxes"], strict=True
            )
        ]


class Segmenter(_VisionModel):
    """Returns a mask for each object, or for each class if the model knows only classes."""

    def __call__(self, image: media.Picture, *, threshold: float = 0.9) -> list[LabelledMask]:
        picture, names = media.picture_from(image), self.manifest.labels
        outputs, sizes = self._seen(picture), [picture.size[::-1]]
        for kind in ("panoptic", "instance"):
            if read := getattr(self._reader, f"post_process_{kind}_segmentation", None):
                (found,) = read(
                    outputs,
                    threshold=threshold,
                    overlap_mask_area_threshold=0.5,
                    target_sizes=sizes,
                )
                return [
                    _mask(
                        found["segmentation"] == each["id"], names[each["label_id"]], each["score"]
                    )
                    for each in found["segments_info"]
                ]
        (classes,) = self._reader.post_process_semantic_segmentation(outputs, target_sizes=sizes)
        return [_mask(classes == each, names[each], None) for each in classes.unique().tolist()]


def _mask(is_inside: torch.Tensor, label: str | None, score: float | None) -> LabelledMask:
    return LabelledMask(
        label=label, score=score, mask=Image.fromarray(is_inside.numpy().astype(np.uint8) * 255)
    )


class DepthEstimator(_VisionModel):
    """Returns the depth of each pixel, and the same as a grey picture."""

    def __call__(self, image: media.Picture) -> Depth:
        picture = media.picture_from(image)
        (found,) = self._reader.post_process_depth_estimation(
            self._seen(picture), [picture.size[::-1]]
        )
        depth = found["predicted_depth"].float()
        shares = ((depth - depth.min()) / (depth.max() - depth.min())).nan_to_num()
        return Depth(predicted_depth=depth, depth=Image.fromarray((shares * 255).byte().numpy()))


class Restorer(_VisionModel):
    """Enlarges or restores a picture of any size, in tiles of the file's size."""

    def __call__(self, image: media.Picture) -> Image.Image:
        picture, limits = media.picture_from(image), self._settings("image")
        picture = picture if limits["channels"] == 3 else picture.convert("L")
        pixels = self._reader(images=picture, do_pad=False, return_tensors="pt")["pixel_values"]
        (rows, columns), height, width = pixels.shape[2:], limits["height"], limits["width"]
        pixels = F.pad(pixels, (0, -columns % width, 0, -rows % height), "replicate")
        strips = [
            torch.cat([self._restored(tile) for tile in strip.split(width, 3)], 2)
            for strip in pixels.split(height, 2)
        ]
        whole = torch.cat(strips, 1)
        scale = whole.shape[1] // pixels.shape[2]
        levels = (whole[:, : rows * scale, : columns * scale].clamp(0, 1) * 255).round().byte()
        return Image.fromarray(levels.permute(1, 2, 0).squeeze(2).numpy())

    def _restored(self, tile: torch.Tensor) -> torch.Tensor:
        return next(iter(self.run_named("forward", {"pixel_values": tile}).values()))[0]


class PoseEstimator(_VisionModel):
    """Returns the keypoints of the person in each box. A box is [left, top, width, height]."""

    def __call__(
        self,
        image: media.Picture,
        *,
        boxes: Sequence[Sequence[float]] | None = None,
        expert: int = 0,
    ) -> list[dict[str, torch.Tensor]]:
        """By default the one box is the whole picture. `expert` chooses ViTPose+'s dataset."""
        picture = media.picture_from(image)
        people = [[0, 0, *picture.size]] if boxes is None else [list(box) for box in boxes]
        if not people:
            return []
        crops = self._reader(images=picture, boxes=[people], return_tensors="pt")["pixel_values"]
        calls = (
            {"pixel_values": x, "dataset_index": torch.tensor([expert])} for x in crops.split(1)
        )
        heatmaps = torch.cat([self.run_named("forward", each)["heatmaps"] for each in calls])
        return self._reader.post_process_pose_estimation(
            BatchFeature({"heatmaps": heatmaps}), boxes=[people]
        )[0]


class MaskGenerator(_VisionModel):
    """Returns masks of the object at some points, the best first.

    A point is [x, y], and by default the centre. Its label is 1 on the object, and 0 off it.
    """

    _last: tuple[torch.Tensor, torch.Tensor] | None = None  # A picture's pixels and features.

    def __call__(
        self,
        image: media.Picture,
        *,
        points: Sequence[Sequence[float]] | None = None,
        point_labels: Sequence[int] | None = None,
    ) -> list[LabelledMask]:
        picture = media.picture_from(image)
        clicks = [list(each) for each in points or [[picture.width / 2, picture.height / 2]]]
        if point_labels is not None and len(point_labels) != len(clicks):
            raise InputError(f"There are {len(clicks)} points, and {len(point_labels)} labels.")
        given = self.processor(images=picture, input_points=[[clicks]], return_tensors="pt")
        if self._last is None or not self._last[0].equal(given["pixel_values"]):
            self._last = given["pixel_values"], self.run_named("vision_encoder", given)["features"]
        marks = torch.tensor([[list(point_labels or [1] * len(clicks))]])
        found = self.run_named(
            "mask_decoder",
            {"features": self._last[1], "points": given["input_points"], "labels": marks},
        )
        sizes = [
            given[name] for name in ("original_sizes", "reshaped_input_sizes") if name in given
        ]
        (masks,), scores = (
            self.processor.post_process_masks(found["masks"], *sizes),
            found["scores"].flatten(),
        )
        return [
            _mask(masks[0, at], None, float(scores[at])) for at in scores.argsort(descending=True)
        ]
