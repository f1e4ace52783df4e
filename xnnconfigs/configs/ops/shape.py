"""Ops that rearrange data, with fixed or dynamic sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import randn

from xnnconfigs import Builder, Case, Cause, Value, lowering
from xnnconfigs.configs.samples import batch_and_length

aten = torch.ops.aten


@lowering(
    aten.view_copy.default,
    aten.unsqueeze_copy.default,
    aten.squeeze_copy.dims,
    aten.squeeze_copy.dim,
    aten.alias_copy.default,
    aten.clone.default,
    "dim_order_ops._clone_dim_order.default",
    keeps_half=True,
)
def reshape(b: Builder, x: Value, *args: Any, **layout: object) -> Value:
    """Lowers view, squeeze, unsqueeze, alias and clone.

    With two or more dynamic axes, only fixed axes can split or merge, into at most 64 pieces.
    """
    if not args:
        return x
    if b.op is aten.view_copy.default:
        return b.reshape(x, args[0])
    if b.op is aten.unsqueeze_copy.default:
        return b.unsqueeze(x, args[0])
    dims = [args[0]] if isinstance(args[0], int) else args[0]
    return b.squeeze(x, *(dim for dim in dims if x.ndim and x.shape[dim] == 1))


@lowering(aten.permute_copy.default, keeps_half=True)
def permute(b: Builder, x: Value, dims: Sequence[int]) -> Value:
    """Lowers permute and transpose, and drops those that cancel."""
    return b.permute(x, dims)


@lowering(
    aten.slice_copy.Tensor,
    aten.select_copy.int,
    aten.split_with_sizes_copy.default,
    aten.slice_scatter.default,
    keeps_half=True,
)
def slicing(b: Builder, x: Value, *args: Any) -> Value | list[Value]:
    """Lowers slice, select, split, chunk and slice assignment, at fixed places.

    A dynamic axis can be cut only from its front. A step needs a fixed axis.
    """
    if b.op is aten.select_copy.int:
        return b.select(x, *args)
    if b.op is aten.split_with_sizes_copy.default:
        sizes, dim = args
        return [b.slice(x, dim, *ends) for ends in pairwise(accumulate(sizes, initial=0))]
    if b.op is aten.slice_scatter.default:
        return _assigned(b, x, *args)
    dim, start, end, step = args
    return b.slice(x, dim, start or 0, end, step)


def _assigned(
    b: Builder, x: Value, source: Value, dim: int, start: int | None, end: int | None, step: int
) -> Value:
    size = b.fixed(x.shape[dim], "axis")
    b.require(step == 1, "its step is not 1")
    start, end, _ = slice(b.fixed(start, "start"), b.fixed(end, "end")).indices(size)
    parts = [source]
    if start > 0:
        parts.insert(0, b.slice(x, dim, 0, start))
    if end < size:
        parts.append(b.slice(x, dim, end))
    return b.concat(parts, dim)


@lowering(aten.cat.default, keeps_half=True)
def concat(b: Builder, parts: Sequence[Value], dim: int) -> Value:
    """Lowers cat and stack, of any number of tensors."""
    return b.concat(parts, dim)


@lowering(aten.constant_pad_nd.default, keeps_half=True)
def pad(b: Builder, x: Value, amounts: Sequence[int], value: float) -> Value:
    """Lowers constant padding. A negative amount crops."""
    for dim, before, after in zip(range(-1, -7, -1), amounts[::2], amounts[1::2], strict=False):
        before, after = b.fixed(before, "padding"), b.fixed(after, "padding")
        x = b.pad(x, dim, max(before, 0), max(after, 0), value)
        x = b.slice(x, dim, max(-before, 0), after if after < 0 else None)
    return x


@lowering(aten.expand_copy.default, keeps_half=True)
def expand(b: Builder, x: Value, shape: Sequence[int], implicit: bool) -> Value:
    """Lowers expand to fixed sizes."""
    return b.expand(x, shape)


# Cases.


@reshape.cases
def _reshape() -> Iterator[Case]:
    def heads(x: torch.Tensor) -> torch.Tensor:
        return x.sin().unflatten(-1, (3, 4)).softmax(-1).flatten(2).cos()

    yield Case(lambda x: x.sin().flatten(2).unsqueeze(1).cos().squeeze(1), randn(2, 3, 4, 5))
    yield Case(heads, **batch_and_length(12))
    yield Case(lambda x: x.sin().unsqueeze(1).cos().squeeze(1).exp(), **batch_and_length(4))
    yield Case(lambda x: x.sin().transpose(0, 1).reshape(-1, 4).cos(), **batch_and_length(4))
    merged = Case(lambda x: x.flatten(0, 1).sin().view(x.shape).cos(), **batch_and_length(4))
    yield replace(merged, refused=Cause.DYNAMIC_SHAPE, options={"disable": ["unmerged_axes"]})


@permute.cases
def _permute() -> Iterator[Case]:
    yield Case(lambda x: x.transpose(1, 3).sin(), randn(2, 3, 4, 5))
    yield Case(lambda x: x.mT.sin().mT, randn(2, 3, 4), nodes={"StaticTranspose": 0})


@slicing.cases
def _slicing() -> Iterator[Case]:
    def assign(x: torch.Tensor) -> torch.Tensor:
        y = x.sin()
        y[:, 1:2] = x[:, :1].cos()
        return y

    yield Case(lambda x: x[:, 1:].sin() * x[:, -1:, :, 1::2].sum(-1, True), randn(2, 3, 4, 6))
    yield Case(assign, randn(2, 3, 4, 5))
    yield Case(lambda x: torch.mul(*x.chunk(2, -1)) + x[:, :, 0, None], **batch_and_length(8))
    yield Case(lambda x: x.sin()[:, 0].cos(), **batch_and_length(8))
    yield Case(lambda x: x.sin()[:, -1], refused=Cause.DYNAMIC_SHAPE, **batch_and_length(8))


@concat.cases
def _concat() -> Iterator[Case]:
    yield Case(lambda x: torch.cat([x * n for n in range(1, 8)], 1), randn(2, 3, 4, 5))
    yield Case(lambda x: torch.stack([x, x.sin()], 2).cos(), **batch_and_length(4))


@pad.cases
def _pad() -> Iterator[Case]:
    yield Case(lambda x: F.pad(x.sin(), (1, 2, -1, 3), value=0.5), randn(2, 3, 4, 5))
    yield Case(lambda x: F.pad(x, (1, 0), value=-torch.inf).softmax(-1), randn(3, 4))


@expand.cases
def _expand() -> Iterator[Case]:
    yield Case(lambda x: x[:, :1].expand(-1, 7, -1, -1).softmax(1), randn(2, 3, 4, 5))
    yield Case(lambda x: x.sin().expand(-1, -1, 5).softmax(2), **batch_and_length(1))
