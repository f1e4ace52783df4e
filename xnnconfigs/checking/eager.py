"""Runs the methods of a program eagerly, as they are or with noise of the size of rounding."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Evaluator, Snapshot
from xnnconfigs.analysis.layers import is_layer
from xnnconfigs.runtime.calls import Call

aten = torch.ops.aten
_LAST_DIGITS = {torch.float32: 4, torch.float16: 1, torch.bfloat16: 1}
_EXACT = (aten.where.self, aten.masked_fill.Scalar, aten.floor.default, aten.ceil.default)

# Near their zeros, the kernels of these have an absolute error.
_APPROXIMATED = (aten.gelu.default, aten.log.default, aten.sin.default, aten.cos.default)


class Eager:
    """With `shares_state`, buffers of one name are the same in all methods, as on the host."""

    def __init__(
        self,
        methods: Mapping[str, Snapshot],
        shares_state: bool = True,
        seed: int | None = None,
        watched: Collection[Node] = (),
        layer_noise: float = 0.0,
    ) -> None:
        """With a `seed`, each result gets the noise that another order of arithmetic could give.

        Each layer's result then also gets `layer_noise`, as a share of its root mean square.
        """
        self.forced: Mapping[str, Any] = {}
        """The results of another run's selections, by their names. This run picks as they did."""
        self._layer_noise = layer_noise
        self.seen: dict[Node, Any] = {}
        """The values of the `watched` nodes in the last call."""
        self._watched, self._is_noisy = set(watched), seed is not None
        self._generator = torch.Generator().manual_seed(seed or 0)
        self._rounded = {
            node.all_input_nodes[0]
            for method in methods.values()
            for node in method.nodes
            if rounds_its_input(node)
        }
        state: dict[str, Any] = {}
        self._evaluators = {
            name: Evaluator(
                method.as_the_runtime_returns, self._observe, state if shares_state else None
            )
            for name, method in methods.items()
        }

    def bodies_run(self, method: str) -> set[GraphModule]:
        return self._evaluators[method].bodies_run

    @torch.no_grad()
    def call(self, call: Call, is_accepted: bool = True) -> list[Any]:
        """As the runtime does, it gives the inputs that the call wrote to, and then the results."""
        self.seen = {}
        return self._evaluators[call.method].call(call.inputs, is_accepted)

    def _observe(self, node: Node, values: Mapping[Node, Any], result: Any) -> Any:
        if node.name in self.forced:
            result = _picked_as(node, values, result, self.forced[node.name])
        if node in self._watched:
            self.seen[node] = result
        return self._with_noise(node, result) if self._is_noisy else result

    def _with_noise(self, node: Node, result: Any) -> Any:
        if not isinstance(result, torch.Tensor) or result.dtype not in _LAST_DIGITS:
            return result
        if self._layer_noise and is_layer(node):
            size = result.float().square().mean().sqrt().nan_to_num(0, 0)
            return result + self._uniform(result) * (3**0.5 * self._layer_noise * size)
        if node in self._rounded and result.numel():
            step = (result.amax(-1, True).clamp(min=0) - result.amin(-1, True).clamp(max=0)) / 255
            return result + self._uniform(result) * step / 2
        if fx.moves_data(node) or fx.op(node) in (*_EXACT, *fx.CASTS) or not node.all_input_nodes:
            return result
        if getattr(fx.op(node), "is_view", False) or fx.op(node) in fx.WRITES:
            return result
        digits = _LAST_DIGITS[result.dtype] * torch.finfo(result.dtype).eps
        noisy = result * (1 + self._uniform(result) * digits)
        if fx.op(node) in _APPROXIMATED:
            noisy += self._uniform(result) * digits
        return noisy.where(noisy.isfinite(), result)

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        return (torch.rand(like.shape, generator=self._generator) * 2 - 1).to(like.dtype)


def _picked_as(node: Node, values: Mapping[Node, Any], own: Any, other: Any) -> Any:
    """Returns the other run's indices, with this run's values at them."""
    if isinstance(own, torch.Tensor):
        return other
    named, indices = fx.arguments(node), other[1]
    source, dim = values[named["self"]], named.get("dim", -1)
    if own[1].shape != indices.shape or not indices.numel():
        return own
    if indices.dim() == source.dim():
        return source.gather(dim, indices), indices
    return source.gather(dim, indices.unsqueeze(dim)).squeeze(dim), indices


def rounds_its_input(node: Node) -> bool:
    """Whether it is one of our ops with a float input and a quantized weight."""
    if getattr(fx.op(node), "namespace", None) != "xnnconfigs" or len(node.all_input_nodes) < 2:
        return False
    x, weight = node.all_input_nodes[:2]
    return fx.dtype(x) in _LAST_DIGITS and fx.dtype(weight) in (torch.int8, torch.uint8)
