"""Full-size vision and audio models with random weights, for benchmarks.encoders."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.models import Call, Model


def _calibrated(model: nn.Module, *shape: int) -> Model:
    """Batch norms that have seen the input keep the activations from vanishing."""
    x = torch.randn(2, *shape)
    torch.optim.swa_utils.update_bn([x], model)
    return Model(Call(model, lambda m, x: m(x)), (x[:1].clone(),))


def _from_torchvision(name: str) -> Model:
    import torchvision

    torch.manual_seed(0)
    return _calibrated(torchvision.models.get_model(name), 3, 224, 224)


def convnext(attention: str) -> Model:
    return _from_torchvision("convnext_tiny")


def swin(attention: str) -> Model:
    return _from_torchvision("swin_t")


def mobilenet(attention: str) -> Model:
    return _from_torchvision("mobilenet_v3_large")


def efficientnet(attention: str) -> Model:
    return _from_torchvision("efficientnet_b0")


def resnet18(attention: str) -> Model:
    return _from_torchvision("resnet18")


def samples(model: Model) -> list[tuple[torch.Tensor]]:
    """For calibration."""
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(model.inputs[0].shape, generator=generator),) for _ in range(4)]


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _Forked(nn.Module):
    """Half of the channels pass through a residual pair, and all are joined again."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        half = width // 2
        self.enter, self.leave = _unit(inputs, width), _unit(3 * half, width)
        self.pair = nn.Sequential(_unit(half, half, 3), _unit(half, half, 3))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        kept, passed = self.enter(x).chunk(2, 1)
        return self.leave(torch.cat([kept, passed, passed + self.pair(passed)], 1))


class _Detector(nn.Module):
    """YOLO's usual parts, at the widths of its smallest models."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = _unit(3, 16, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(n // 2, n, 3, 2), _Forked(n, n)) for n in (32, 64, 128, 256)
        )
        self.narrow, self.widen = _unit(256, 128), _unit(512, 256)
        self.necks = nn.ModuleList([_Forked(384, 128), _Forked(192, 64)])
        self.heads = nn.ModuleList(
            nn.Sequential(_unit(n, 64, 3), _unit(64, 64, 3), nn.Conv2d(64, 64 + 80, 1))
            for n in (256, 128, 64)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scales = [self.stem(x)]
        for stage in self.stages:
            scales.append(stage(scales[-1]))
        pooled = [self.narrow(scales.pop())]
        for _ in range(3):
            pooled.append(F.max_pool2d(pooled[-1], 5, 1, 2))
        maps = [self.widen(torch.cat(pooled, 1))]
        for neck in self.necks:
            maps.append(neck(torch.cat([F.interpolate(maps[-1], scale_factor=2), scales.pop()], 1)))
        found = [head(each).flatten(2) for head, each in zip(self.heads, maps, strict=True)]
        boxes, classes = torch.cat(found, 2).split([64, 80], 1)
        edges = boxes.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]
        return torch.cat([edges.sum(2), classes.sigmoid()], 1)


def detector(attention: str) -> Model:
    torch.manual_seed(0)
    return _calibrated(_Detector(), 3, 640, 640)


def _level(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (inputs, outputs):
        convolution = nn.Conv2d(width, outputs, 3, padding=1, padding_mode="reflect")
        layers += [convolution, nn.GroupNorm(8, outputs), nn.Mish()]
    return nn.Sequential(*layers)


class _UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.last = _level(3, 32), nn.Conv2d(32, 8, 1)
        self.down = nn.ModuleList(_level(n // 2, n) for n in (64, 128, 256))
        self.up = nn.ModuleList(_level(3 * n, n) for n in (128, 64, 32))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skipped, x = [], self.first(x)
        for level in self.down:
            skipped.append(x)
            x = level(F.max_pool2d(x, 2))
        for level in self.up:
            larger = F.interpolate(x, scale_factor=2, mode="bilinear")
            x = level(torch.cat([larger, skipped.pop()], 1))
        return self.last(x).log_softmax(1)


def unet(attention: str) -> Model:
    torch.manual_seed(0)
    return _calibrated(_UNet(), 3, 256, 256)


def conformer(attention: str) -> Model:
    """The size of Conformer-M, on five seconds of sound."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    config = transformers.Wav2Vec2ConformerConfig(**sizes, num_hidden_layers=16, vocab_size=32)
    model = transformers.Wav2Vec2ConformerForCTC(config)
    return Model(Call(model, lambda m, x: m(x).logits), (torch.randn(1, 80000),))


MODELS: dict[str, Callable[[str], Model]] = {
    build.__name__: build
    for build in (convnext, swin, mobilenet, efficientnet, resnet18, detector, unet, conformer)
}
CAMERA = {build.__name__: build for build in (efficientnet, mobilenet, resnet18, detector)}
