"""Runs the float model for the quantizer, which needs its activations and not its results."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Evaluator, Observer, Snapshot
from xnnconfigs.core.errors import InputError
from xnnconfigs.core.progress import FEWER, Progress, counted
from xnnconfigs.quantization.calibration.samples import Calls

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_MASKED = -1e30


class QuickEvaluator(Evaluator):
    """It leaves out what neither the `wanted` nodes nor the state depend on."""

    def __init__(
        self,
        model: Snapshot,
        observer: Observer | None,
        wanted: Collection[Node],
        state: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(model, observer, state)
        self._needed = needed_for(model, wanted)

    def run_node(self, n: Node) -> Any:
        if n.op == "call_function" and n not in self._needed:
            return None
        return super().run_node(n)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _called(target, args, kwargs)


def needed_for(model: Snapshot, wanted: Collection[Node]) -> set[Node]:
    finals = fx.results(model.graph)
    needed = {*wanted, *(finals[at] for at in model.updated)}
    for node in reversed(model.graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def evaluated(node: Node, values: Mapping[Node, Any]) -> Any:
    return _called(node.target, *map_arg((node.args, node.kwargs), values.__getitem__))


def _called(target: Any, args: Any, kwargs: Any) -> Any:
    """Attention over a cache skips the positions at its end that no query sees."""
    mask = args[3] if target is _ATTENTION and len(args) > 3 else None
    if mask is not None and mask.dim() and mask.numel() and mask.shape[-1] == args[1].shape[-2]:
        is_seen = mask if mask.dtype == torch.bool else mask > _MASKED
        seen = is_seen.reshape(-1, mask.shape[-1]).any(0).nonzero()
        count = int(seen[-1]) + 1 if len(seen) else mask.shape[-1]
        keys, values = (x[..., :count, :] for x in args[1:3])
        args = (args[0], keys, values, mask[..., :count], *args[4:])
    return target(*args, **kwargs)


def each_call(calls: Calls, evaluator: Evaluator, progress: Progress) -> Iterator[None]:
    for call in counted(progress, "calibrating: call", calls, FEWER):
        try:
            evaluator.call(call)
        except (RuntimeError, IndexError) as error:
            reason = " ".join(str(error).split())[:200]
            raise InputError(f"eager PyTorch rejects a calibration sample: {reason}") from error
        yield
