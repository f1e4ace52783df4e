"""Plans the filled part of a cache onto the cache itself, so that it is not copied."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from executorch.exir import memory
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.pass_base import PassResult
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.tensor import ALIGNMENT, TensorSpec
from torch.export import ExportGraphSignature
from torch.fx import GraphModule, Node

from xnnconfigs import fx
from xnnconfigs.core.sizes import Size, product, size_of

aten = torch.ops.aten


@dataclass(frozen=True)
class _Alias:
    """A tensor that lies inside another."""

    spec: TensorSpec
    base: TensorSpec
    offset: int


class PrefixSharingPlanner(MemoryPlanningPass):
    """Turns the copy of a contiguous slice into `empty.out`, which only sets a tensor's sizes."""

    def __init__(self, **settings: object) -> None:
        super().__init__(**settings)
        self._late: list[_Alias] = []

    def run_multimethod(self) -> None:
        super().run_multimethod()  # Only now do buffers that methods share have their places.
        for alias in self._late:
            alias.spec.mem_id = alias.base.mem_id
            alias.spec.mem_offset = alias.base.mem_offset + alias.offset
        self._late.clear()

    def run(
        self, graph_module: GraphModule, graph_signature: ExportGraphSignature | None = None
    ) -> PassResult:
        graph = graph_module.graph
        specs = graph_signature.output_specs if graph_signature else ()
        last_writes = {
            result
            for spec, result in zip(specs, fx.results(graph), strict=False)
            if spec.target and fx.op(result) is aten.index_put_.default
        }
        sizes: dict[Size, Node] = {}
        for node in list(graph.nodes):
            if isinstance(node.meta.get("val"), torch.SymInt):
                sizes.setdefault(size_of(node.meta["val"]), node)
            elif node.target is aten.slice_copy.Tensor_out:
                self._share(node, sizes, last_writes)
        graph_module.recompile()
        return super().run(graph_module, graph_signature)

    def _share(self, node: Node, sizes: dict[Size, Node], last_writes: set[Node]) -> None:
        source = node.all_input_nodes[0]
        written = source.all_input_nodes[0] if source.target is memory.view else source
        shape = [sizes.get(size) if fx.is_dynamic(size) else size for size in fx.shape(node)]
        only_delegates = all(user.target is executorch_call_delegate for user in node.users)
        offset = _offset(node)
        if written not in last_writes or not only_delegates or None in shape or offset is None:
            return
        spec, base = node.meta["spec"], written.meta["spec"]
        if offset % self.alignment or offset + spec.allocated_memory > base.allocated_memory:
            return
        if self.share_mutable_buffers:
            self._late.append(_Alias(spec, base, offset))
        else:
            spec.storage_base, spec.storage_base_offset = base, offset
        node.target, node.args, node.kwargs = aten.empty.out, (shape,), {"out": node.kwargs["out"]}
        if source is not written and not source.users:
            source.graph.erase_node(source)


def _offset(piece: Node) -> int | None:
    """Where a slice starts in its source, in bytes, if it is one run at a fixed place."""
    named = fx.arguments(piece)
    whole, start = fx.shape(named["self"]), named["start"] or 0
    dim = named["dim"] % len(whole)
    if not isinstance(start, int) or start < 0 or named["step"] != 1:
        return None
    if product(whole[:dim]) != 1 or any(map(fx.is_dynamic, whole)):
        return None
    return start * product(whole[dim + 1 :]) * piece.meta["val"].element_size()


def shared_slices(writes: Collection[Node], inside: Collection[Node]) -> list[Node]:
    """The slices that the planner will share, foreseen while the delegates' nodes are `inside`."""
    views = [u for write in writes for u in write.users if fx.op(u) is aten.view_copy.default]
    return [
        piece
        for source in (*writes, *views)
        for piece in source.users
        if fx.op(piece) is aten.slice_copy.Tensor and all(user in inside for user in piece.users)
        if (offset := _offset(piece)) is not None and offset % ALIGNMENT == 0
    ]
