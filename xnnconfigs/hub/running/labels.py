"""Turns a classifier's logits into labels with scores, as transformers' pipelines do."""

from typing import TypedDict

import torch

from xnnconfigs.core.errors import InputError
from xnnconfigs.runtime.manifest import Manifest


class Label(TypedDict):
    label: str
    score: float


def ranked(names: list[str], scores: torch.Tensor, top_k: int | None = None) -> list[Label]:
    if top_k is not None and top_k < 1:
        raise InputError(f"top_k must be at least 1, not {top_k}.")
    order = scores.argsort(descending=True, stable=True)[:top_k].tolist()
    return [{"label": names[at], "score": float(scores[at])} for at in order]


def best(manifest: Manifest, logits: torch.Tensor, top_k: int | None) -> list[Label]:
    function, scores = manifest.preprocessing["scores"]["function"], logits.float()
    if function != "none":
        scores = scores.sigmoid() if function == "sigmoid" else scores.softmax(-1)
    return ranked(manifest.labels, scores, top_k)
