"""Gives each weight the format that the user asked for, or the reason why it stays float."""

from collections.abc import Collection

import torch

from xnnconfigs.analysis.layers import convolution_of
from xnnconfigs.core import marks
from xnnconfigs.quantization.config import EVERY_LAYER, FORMATS, QuantizationConfig
from xnnconfigs.quantization.formats import FLOAT16, INT4, INT4_G32, INT4_G128, INT8, Format
from xnnconfigs.quantization.layers import row_blocks
from xnnconfigs.quantization.model import Kind, Layer, Weight
from xnnconfigs.quantization.plan import Choice
from xnnconfigs.quantization.weights import signal_processing

TOO_LOSSY = "static int8 would cost too much accuracy there"
_LEAST_FILTER = 4096
"""A smaller convolution saves few bytes, and is usually the first, which is the most delicate."""


def choice_for(
    weight: Weight,
    config: QuantizationConfig,
    static: Collection[Layer] = (),
    was_static: bool = False,
) -> Choice:
    """Tied layers stay tied, at the widest of their settings.

    The layers in `static` have fixed ranges. With `was_static`, one of its layers has lost them.
    """
    rules = [config.rule_for(layer.node) for layer in weight.layers]
    formats = [rule.format for rule in rules if rule and rule.format]
    is_named = any(rule and rule.pattern != EVERY_LAYER for rule in rules)
    if len(formats) < len(rules):
        tied = "it is tied to a layer that stays float"
        return Choice(why_float=tied if formats else "you asked for it")
    if any(marks.RESERVED.of(layer.node) for layer in weight.layers):
        return Choice(why_float="an earlier partitioner takes its layer")
    wanted = max(formats, key=FORMATS.index)
    dynamic = [layer for layer in weight.layers if layer not in static]
    if not is_named and any(map(_downsamples_a_signal, dynamic)):
        wanted = "float16"
    if obstacle := _obstacle(weight, wanted, dynamic, is_named, was_static):
        return Choice(why_float=obstacle, is_kept_in_float=was_static)
    if wanted == "float16":
        return Choice(FLOAT16)
    columns = weight.matrix.shape[1]
    if wanted == "int8" or weight.has(Kind.CONVOLUTION) or not INT4_G32.fits(columns):
        is_static = len(dynamic) < len(weight.layers)
        return Choice(INT8, is_static=is_static, is_kept_in_float=was_static)
    if wanted == "int4g32":
        return Choice(INT4_G32)
    has_samples = any(layer.method.calls for layer in weight.layers)
    narrower = [each for each in (INT4, INT4_G128) if has_samples and _has_groups(each, columns)]
    return Choice(INT4_G32, alternatives=(*narrower, INT4_G32, *[INT8] * (not is_named)))


def _has_groups(format: Format, columns: int) -> bool:
    """One group for a whole row is the per-channel form, on a slower kernel."""
    return format.fits(columns) and format.group_size != columns


def _downsamples_a_signal(layer: Layer) -> bool:
    """A waveform's front end. One scale for a whole sound would erase its quiet parts."""
    found = convolution_of(layer.node)
    return bool(found and len(found.stride) == 1 and found.stride[0] > 1 and not found.transposed)


def _obstacle(
    weight: Weight, wanted: str, dynamic: list[Layer], is_named: bool, was_static: bool
) -> str:
    matrix = weight.matrix
    peak = torch.stack([block.abs().max().float() for block in row_blocks(matrix)]).max()
    if not peak.isfinite():
        return "it is not finite"
    if not weight.has(Kind.EMBEDDING) and (kind := signal_processing.kind_of(matrix)):
        return f"it is {kind}, which rounding would ruin"
    if wanted == "float16":
        if matrix.dtype != torch.float32:
            return "it has 16 bits already"
        return "" if peak.half().isfinite() else "it does not fit in float16"
    convolutions = [found for layer in dynamic if (found := convolution_of(layer.node))]
    if any(convolution.is_depthwise for convolution in convolutions):
        if was_static:
            return TOO_LOSSY
        return "a depthwise convolution needs static int8, with calibration and beside another"
    if convolutions and matrix.numel() < _LEAST_FILTER and not is_named:
        return TOO_LOSSY if was_static else "it is a small convolution"
    return ""
