"""Backend settings for caches: writes in place, and prefixes that are not copied."""

from typing import Any

import torch
from executorch.exir import memory
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from xnnconfigs import fx
from xnnconfigs._private import exir_ops
from xnnconfigs.constants import Constants
from xnnconfigs.sizes import product, size_of

aten = torch.ops.aten
IN_PLACE = "xnnconfigs.in_place"


def write_state_in_place(program: ExportedProgram) -> None:
    """Turns index_put on state into index_put_.

    ExecuTorch's own pass converts every index_put, though the in-place kernel takes few.
    """
    place = {node: index for index, node in enumerate(program.graph.nodes)}
    for state in Constants(program).state:
        while state.users:
            last = max(state.users, key=place.__getitem__)
            marked = (last.meta.get("custom") or {}).get(IN_PLACE)
            if not marked or fx.op(last) is not aten.index_put.default or last.args[0] is not state:
                break
            if any(fx.base_name(user) == "view" for user in state.users):
                break  # A view shares the memory, and may be read after the write.
            last.target, state = exir_ops.edge.aten.index_put_.default, last
    program.graph_module.recompile()


class PrefixSharingPlanner(MemoryPlanningPass):
    """Plans a contiguous slice of a cache onto the cache itself.

    The copy becomes `empty.out`, which sets a tensor's sizes and leaves its memory alone.
    """

    def __init__(self, share_mutable_buffers: bool = False) -> None:
        super().__init__(share_mutable_buffers=share_mutable_buffers)
        self._late: list[tuple[Any, Any, int]] = []

    def run_multimethod(self) -> None:
        super().run_multimethod()  # Only now do buffers that methods share have their places.
        for spec, base, offset in self._late:
            spec.mem_id, spec.mem_offset = base.mem_id, base.mem_offset + offset
        self._late.clear()

    def run(self, graph_module: GraphModule, graph_signature: Any = None) -> Any:
        graph = graph_module.graph
        sizes: dict[Any, Node] = {}
        specs = graph_signature.output_specs if graph_signature else ()
        last_writes = {
            result
            for spec, result in zip(specs, graph.output_node().args[0], strict=False)  # type: ignore[arg-type]
            if spec.target and fx.base_name(result) == "index_put_"
        }
        for node in list(graph.nodes):
            if isinstance(node.meta.get("val"), torch.SymInt):
                sizes.setdefault(size_of(node.meta["val"]), node)
            elif node.target is aten.slice_copy.Tensor_out:
                self._share(node, sizes, last_writes)
        graph_module.recompile()
        return super().run(graph_module, graph_signature)

    def _share(self, node: Node, sizes: dict[Any, Node], last_writes: set[Any]) -> None:
        named = fx.arguments(node)
        source, start = named["self"], named["start"] or 0
        written = source.args[0] if source.target is memory.view else source
        whole, dim = fx.shape(source), named["dim"] % len(fx.shape(source))
        shape = [sizes.get(size) if fx.is_dynamic(size) else size for size in fx.shape(node)]
        if (
            written not in last_writes
            or not all(fx.base_name(user) == "executorch_call_delegate" for user in node.users)
            or not isinstance(start, int)
            or start < 0
            or named["step"] != 1
            or product(whole[:dim]) != 1
            or any(map(fx.is_dynamic, whole))
            or None in shape
        ):
            return
        offset = start * product(whole[dim + 1 :]) * node.meta["val"].element_size()
        spec, base = node.meta["spec"], written.meta["spec"]
        if offset % self.alignment or offset + spec.allocated_memory > base.allocated_memory:
            return
        if self.share_mutable_buffers:
            self._late.append((spec, base, offset))
        else:
            spec.storage_base, spec.storage_base_offset = base, offset
        node.target, node.args, node.kwargs = aten.empty.out, (shape,), {"out": node.kwargs["out"]}
        if source is not written and not source.users:
            source.graph.erase_node(source)
