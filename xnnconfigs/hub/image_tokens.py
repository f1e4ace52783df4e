"""Lets a decoder tell an image's embeddings from a text's, so that they can attend both ways.

ExecuTorch's runner gives the decoder embeddings and positions, and nothing else. So the vision
encoder leaves a mark in the last digits of a few channels: each becomes a float16 number times
1 + 2**-13. That fills all 24 bits, and four channels of a text's embedding never all look so.
"""

import torch

_CHANNELS = 4
_MARK = 1 + 2**-13


def _with_mark(channels: torch.Tensor) -> torch.Tensor:
    return channels.half().float() * _MARK


def marked(features: torch.Tensor) -> torch.Tensor:
    return torch.cat([_with_mark(features[..., :_CHANNELS]), features[..., _CHANNELS:]], -1)


def token_types(embeddings: torch.Tensor, start: torch.Tensor, capacity: int) -> torch.Tensor:
    """[1, capacity], with 1 at the positions of this call's image tokens."""
    channels = embeddings[0, :, :_CHANNELS]
    is_image = ((channels - _with_mark(channels)).abs().sum(-1) == 0) & (channels.abs().sum(-1) > 0)
    positions = torch.arange(embeddings.shape[1]) + start
    return torch.zeros(capacity, dtype=torch.long).scatter(0, positions, is_image.long())[None]
