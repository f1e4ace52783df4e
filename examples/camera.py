"""A pretrained ResNet-18 in static int8, from frames of bytes. Argument: a folder of pictures."""

import sys
from pathlib import Path

import timm
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import pil_to_tensor

import xnnconfigs


class Camera(torch.nn.Module):
    """It takes an RGBA frame, as Android's CameraX gives it."""

    def __init__(self) -> None:
        super().__init__()
        self.net = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True)
        settings = timm.data.resolve_model_data_config(self.net)
        self.mean, self.deviation = (
            torch.nn.Buffer(torch.tensor(settings[name]).view(3, 1, 1)) for name in ("mean", "std")
        )

    def forward(self, frame: torch.Tensor) -> torch.Tensor:
        pixels = frame[..., :3].permute(0, 3, 1, 2) / 255
        return self.net((pixels - self.mean) / self.deviation)


def frame_of(path: Path) -> torch.Tensor:
    picture = ImageOps.fit(Image.open(path).convert("RGBA"), (224, 224))
    return pil_to_tensor(picture).permute(1, 2, 0)[None].contiguous()


if len(sys.argv) != 2:
    sys.exit(__doc__)
paths = [path for path in Path(sys.argv[1]).iterdir() if path.suffix in (".jpg", ".jpeg", ".png")]
calls = [(frame_of(path),) for path in sorted(paths)]
partitioner = xnnconfigs.ExtendedXnnpackPartitioner(quantize="int8", calibration=calls)
# It checks the file on a quarter of the pictures, and raises if they come out ruined.
manager = xnnconfigs.lower(torch.export.export(Camera().eval(), calls[0]), partitioner)
Path("camera.pte").write_bytes(manager.buffer)
print(partitioner.report)
