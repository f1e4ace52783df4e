"""The float32 matmul on which an export spends most of its time."""

import torch

_LEAST_WORK = 2**22  # Multiply-adds.


def linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """`x @ weight.T`, in any memory order.

    A large one runs as a 1 x 1 convolution. torch gives those to oneDNN, and matmuls to MKL, which
    takes twice as long on AMD's processors.
    """
    if x.numel() * len(weight) < _LEAST_WORK:
        return x @ weight.t()
    rows = x.reshape(-1, x.shape[-1])
    # oneDNN copies the filters, so they are the smaller side.
    result = _convolved(weight, rows).t() if len(weight) > len(rows) else _convolved(rows, weight)
    return result.reshape(*x.shape[:-1], len(weight))


def _convolved(pixels: torch.Tensor, filters: torch.Tensor) -> torch.Tensor:
    image, kernel = pixels.contiguous()[None, :, None], filters.contiguous()[:, None, None]
    result = torch.conv2d(image.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2))
    return result.permute(0, 2, 3, 1)[0, :, 0]
