"""The encoders, from the model hub, with their code unmodified."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.export import Dim, ExportedProgram

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Call(torch.nn.Module):
    """Exposes one call of a model as `forward`."""

    def __init__(self, model: Any, call: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self.call(self.model, *inputs)


@dataclass
class Model:
    module: torch.nn.Module
    inputs: tuple[torch.Tensor, ...]
    dynamic_shapes: Any = None

    def __post_init__(self) -> None:
        self.module.eval().requires_grad_(False)

    def export(self) -> ExportedProgram:
        return torch.export.export(self.module, self.inputs, dynamic_shapes=self.dynamic_shapes)


def _load(kind: Any, name: str, attention: str, **arguments: Any) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = kind.from_pretrained(
        name, dtype=torch.float32, attn_implementation=attention, **arguments
    )
    torch.manual_seed(0)
    return model


def _text(model: Any, **arguments: Any) -> Model:
    """128 tokens, 28 of them padding, exported for any length up to 512."""
    inputs = torch.randint(1000, 20000, (1, 128)), (torch.arange(128) < 100).long()[None]
    length = {1: Dim("length", min=2, max=512)}
    module = Call(model, lambda m, ids, mask: m(ids, attention_mask=mask, **arguments)[0])
    return Model(module, inputs, ((length, length),))


def minilm(attention: str) -> Model:
    return _text(_load(transformers.AutoModel, MINILM, attention, add_pooling_layer=False))


def distilgpt2(attention: str) -> Model:
    model = _load(transformers.AutoModelForCausalLM, "distilbert/distilgpt2", attention)
    return _text(model, use_cache=False)


def whisper(attention: str) -> Model:
    model = _load(transformers.WhisperModel, "openai/whisper-tiny", attention).encoder
    return Model(Call(model, lambda m, x: m(x)[0]), (torch.randn(1, 80, 3000),))


def dinov2(attention: str) -> Model:
    model = _load(transformers.AutoModel, "facebook/dinov2-small", attention)
    return Model(Call(model, lambda m, x: m(x)[0]), (torch.randn(1, 3, 224, 224),))


def images(slots: int, real: int) -> torch.Tensor:
    """SmolVLM's input: an all-zero image is padding."""
    pixels = torch.rand(1, slots, 3, 512, 512, generator=torch.Generator().manual_seed(0)) * 2 - 1
    pixels[:, real:] = 0
    return pixels


def _smolvlm(attention: str) -> Any:
    return _load(transformers.AutoModel, "HuggingFaceTB/SmolVLM-256M-Instruct", attention)


def smolvlm(attention: str, slots: int = 3) -> Model:
    """The vision tower and connector, behind the model's own selection of real images."""
    module = Call(_smolvlm(attention), lambda m, x: m.get_image_features(x).pooler_output[0])
    return Model(module, (images(slots, slots - 1),))


def smolvlm_static(attention: str, count: int) -> Model:
    """The same layers on a fixed number of images, with no selection."""
    module = Call(
        _smolvlm(attention), lambda m, x: m.connector(m.vision_model(x[0])[0]).flatten(0, 1)
    )
    return Model(module, (images(count, count),))


ENCODERS = {build.__name__: build for build in (minilm, whisper, dinov2, distilgpt2)}
