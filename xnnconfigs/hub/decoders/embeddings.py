"""What the three methods of an image-text model pass to each other.

ExecuTorch's runner hands embeddings from one method to the next unread, so they can carry more
channels than the model's own:

    [ the model's embedding | the inputs of each layer (Gemma 3n, 4) | 1 for an image's token ]
"""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutput

from xnnconfigs.hub.task import Model

_PER_LAYER = "per_layer_inputs"


def _language_inputs(model: Model, ids: torch.Tensor) -> dict[str, Any]:
    """What the model would pass to its language model, which does not run."""
    found: dict[str, Any] = {}

    def note(**arguments: Any) -> BaseModelOutput:
        found.update(arguments)
        return BaseModelOutput(last_hidden_state=arguments["inputs_embeds"])

    inner = model.base_model.language_model  # Of our own copy.
    inner.forward = note
    try:
        model.base_model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    finally:
        del inner.forward
    return found


@dataclass(frozen=True)
class Channels:
    capacity: int
    for_images: torch.Tensor | None = None  # [layers, width], what an image's token gives each.
    token_types: str | None = None  # The argument by which image tokens attend both ways.

    @classmethod
    def of(cls, model: Model, capacity: int) -> "Channels":
        if _PER_LAYER not in inspect.signature(model.forward).parameters:
            return cls(capacity)
        found = _language_inputs(model, torch.tensor([[model.config.image_token_id]]))[_PER_LAYER]
        return cls(capacity, None if found is None else found[0, 0].clone())

    def of_text(self, model: Model, ids: torch.Tensor) -> torch.Tensor:
        if self.for_images is None:
            return self._marked(model.get_input_embeddings()(ids), 0)
        found = _language_inputs(model, ids)
        return self._marked(torch.cat([found["inputs_embeds"], found[_PER_LAYER].flatten(2)], 2), 0)

    def of_image(self, features: torch.Tensor) -> torch.Tensor:
        if self.for_images is not None:
            by_layer = self.for_images.flatten().expand(1, features.shape[1], -1)
            features = torch.cat([features, by_layer], 2)
        return self._marked(features, 1)

    def arguments(self, x: torch.Tensor, start: torch.Tensor) -> dict[str, torch.Tensor]:
        """Of the model, for a call from position `start` on."""
        found = {}
        if self.token_types:
            x, is_image = x[..., :-1], (x[0, :, -1] > 0.5).long()
            positions = torch.arange(x.shape[1]) + start
            types = torch.zeros(self.capacity, dtype=torch.long).scatter(0, positions, is_image)
            found[self.token_types] = types[None]
        if self.for_images is not None:
            x, by_layer = x[..., : -self.for_images.numel()], x[..., -self.for_images.numel() :]
            found[_PER_LAYER] = by_layer.unflatten(2, self.for_images.shape)
        return found | {"inputs_embeds": x}

    def _marked(self, x: torch.Tensor, mark: int) -> torch.Tensor:
        return torch.nn.functional.pad(x, (0, 1), value=mark) if self.token_types else x
