"""What a rewrite changes the graph with."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, TensorArgument
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs._private import (
    FakeTensorMode,
    assert_scalar,
    detect_fake_mode,
    enable_python_dispatcher,
    forget_unbacked_sizes,
)
from xnnconfigs.constants import Constants, is_shared_state, stored
from xnnconfigs.memory import IN_PLACE
from xnnconfigs.partition.claims import Claim, Judge
from xnnconfigs.selection import Selection

_PROVENANCE = ("stack_trace", "nn_module_stack", "torch_fn")


class GraphEditor:
    """A private, functional copy of the program. New nodes go before the node being rewritten."""

    def __init__(
        self,
        program: ExportedProgram,
        selection: Selection,
        size_bounds: int | Mapping[str, int] | None,
    ) -> None:
        self._program, self._graph, self._size_bounds = program, program.graph, size_bounds
        self._constants = Constants(program)
        self._judge = Judge(selection, program, self._constants.data)
        placeholders = self._graph.find_nodes(op="placeholder")
        self._specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        fakes = [node.meta.get("val") for node in self._graph.nodes]
        self._mode: Any = detect_fake_mode(fakes) or FakeTensorMode()
        self._anchor: Node = self._graph.output_node()
        self._shared: dict[Any, Any] = {}
        self._made: set[Node] = set()
        self._stale = False

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a call to an ATen op, or to an `operator` function on sizes.

        Within one rewrite, the same call gives the same node, so layers share their work.
        """

        def make() -> Node:
            with self._graph.inserting_before(self._anchor):
                node = self._graph.call_function(op, args, kwargs)
            node.meta |= {
                key: self._anchor.meta[key] for key in _PROVENANCE if key in self._anchor.meta
            }
            self._infer(node)
            self._made.add(node)
            self._stale |= "unbacked_bindings" in node.meta
            return node

        return self.once((op, repr(args), repr(kwargs)), make)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        """The result of `make()`, remembered under `key` for the rest of this rewrite."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def constant(self, data: torch.Tensor, like: Node | None = None) -> Node:
        """Adds a constant. It is stored in the same file as the constants that `like` reads."""
        data = data.detach().contiguous()
        first = next(
            n for n in self._graph.nodes if n not in self._specs or _is_given(self._specs[n])
        )
        with self._graph.inserting_before(first):
            node = self._graph.placeholder(f"c_xnnconfigs_{len(self._specs)}")
        name = node.target = node.name
        while name in self._program.constants:
            name += "_"
        node.meta["val"] = self._mode.from_tensor(data, static_shapes=True)
        for source in (like, *like.all_input_nodes) if like else ():
            if fx.external_file(source):
                node.meta["custom"] = source.meta["custom"]
        self._specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name)
        self._program.constants[name] = self._constants.data[node] = data
        return node

    def value(self, node: Any) -> torch.Tensor | None:
        """The contents of a constant. A buffer that the program writes is not one."""
        return self._constants.data.get(node) if isinstance(node, Node) else None

    def is_state(self, node: Node) -> bool:
        """Whether a node is a buffer or input that the program writes."""
        return node in self._constants.state

    def reshape_state(self, buffer: Node, change: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Stores a mutable buffer in another shape; False if a caller or method relies on it.

        The rewrite must then adapt the buffer's users, and call `set_state`.
        """
        spec = self._specs[buffer]
        if spec.kind != InputKind.BUFFER or not spec.target or is_shared_state(buffer):
            return False
        data = change(stored(self._program, spec.target)).contiguous()
        home = self._program.state_dict if spec.persistent else self._program.constants
        home[spec.target] = data
        buffer.meta["val"] = self._mode.from_tensor(data, static_shapes=True)
        return True

    def final_state(self, state: Node) -> Node:
        """The node whose value the state holds after a call."""
        return self._results()[self._state_index(state)]

    def set_state(self, state: Node, final: Node) -> None:
        """Makes `final` the value that the state holds after a call."""
        results = self._results()
        results[self._state_index(state)] = final
        self._graph.output_node().args = (tuple(results),)

    def allow_in_place(self, write: Node) -> Node:
        """Lets `lower` run an index_put in place: it has one 1-D index, never negative."""
        write.meta["custom"] = write.meta.get("custom", {}) | {IN_PLACE: True}
        return write

    def size(self, node: Node, dim: int) -> Any:
        """An int, or a node that holds the size at run time. None if nothing so far holds it."""
        size = fx.shape(node)[dim]
        if not fx.is_dynamic(size):
            return size
        for earlier in self._graph.nodes:  # Asking a delegate's tensor would cut the delegate.
            if earlier is self._anchor:
                return None
            held = earlier.meta.get("val")
            if isinstance(held, torch.SymInt) and held.node.expr == size:
                return earlier
            if isinstance(held, torch.Tensor) and size in fx.shape(earlier):
                return self.call(
                    torch.ops.aten.sym_size.int, earlier, fx.shape(earlier).index(size)
                )
        return None

    def promise(
        self, node: Node, least: int | None = None, most: int | None = None, symbol: Any = None
    ) -> None:
        """As torch._check, for the range of a size, or of a `symbol` in a tensor's shape."""

        def after(earlier: Node, op: Any, *args: Any) -> Node:
            with self._graph.inserting_after(earlier):
                made = self._graph.call_function(op, (earlier, *args))
            made.meta["val"] = None
            # Inferring an assertion narrows its symbol, so that waits for a symbol of our own.
            self._infer(made) if op is not assert_scalar else None
            return made

        holders = [n for n in (node, *node.users) if fx.dtype(n) and symbol in fx.shape(n)]
        if fx.tensors(node):
            node = after(
                holders[0], torch.ops.aten.sym_size.int, fx.shape(holders[0]).index(symbol)
            )
        for compare, limit in ((operator.ge, least), (operator.le, most)):
            if limit is not None:
                check = after(after(node, compare, limit), assert_scalar, "a size is out of range")
                self._infer(check) if node in self._made else None
        self._stale = True

    def size_bound(self, name: str, proven: int | None) -> int | None:
        """The user's bound for a data-dependent size. One number bounds all that have none."""
        bounds = self._size_bounds
        return bounds.get(name) if isinstance(bounds, Mapping) else None if proven else bounds

    def require_lowered(self, node: Node) -> Node:
        """Returns a new node, or raises the Refusal that would keep it outside the delegate."""
        verdict = self._judge.lowering_for(node)
        if not verdict:
            raise ValueError(f"no lowering handles {node.target}")
        if not isinstance(verdict, Claim):
            raise verdict.refusal
        return node

    def replace(self, old: Node, new: Node) -> None:
        """Points the users of `old` at `new`, for a rewrite that replaces more than its node."""
        old.replace_all_uses_with(new, lambda user: user is not new)
        self._stale |= "unbacked_bindings" in old.meta

    def _results(self) -> list[Any]:
        return list(self._graph.output_node().args[0])

    def _state_index(self, state: Node) -> int:
        targets = [spec.target for spec in self._program.graph_signature.output_specs]
        return targets.index(self._constants.state[state])

    def _infer(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._fake)
        with self._mode, enable_python_dispatcher():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        node.meta.pop("unbacked_bindings", None)
        if bindings := compute_unbacked_bindings(self._mode.shape_env, node.meta["val"]):
            node.meta["unbacked_bindings"] = bindings

    def _fake(self, node: Node) -> Any:
        if node.op == "get_attr":
            return getattr(self._program.graph_module, str(node.target))
        return node.meta.get("val")

    def _refresh(self) -> None:
        """Infers data-dependent shapes anew, with new symbols. The old ones are the caller's."""
        changed: set[Node] = set()
        for node in self._graph.nodes:
            forget_unbacked_sizes(node.meta.get("val"))
        for node in self._graph.nodes:
            if "unbacked_bindings" in node.meta or changed.intersection(node.all_input_nodes):
                changed.add(node)
                if node.op == "call_function":
                    self._infer(node)

    def _end_rewrite(self) -> None:
        self._shared.clear()
        asserted = set()
        for node in self._graph.find_nodes(op="call_function", target=assert_scalar):
            self._graph.erase_node(node) if node.args[0] in asserted else asserted.add(node.args[0])
        needed = {node for node in self._graph.nodes if "unbacked_bindings" in node.meta}
        for node in reversed(self._graph.nodes):
            if node.target is not assert_scalar and (node.is_impure(False) or node in needed):
                needed.update([node, *node.all_input_nodes])
        doomed: dict[Node, None] = {}  # An assertion must not keep an unused tensor alive.
        for node in self._graph.nodes:
            if node not in needed and (fx.tensors(node) or doomed.keys() & node.all_input_nodes):
                doomed[node] = None
        for node in reversed(doomed):
            self._graph.erase_node(node)
        for node in reversed(self._graph.nodes):
            if node.op == "call_function" and not node.users and not node.is_impure(False):
                self._graph.erase_node(node)
        if self._stale:
            self._refresh()
        self._stale = False

    def _finish(self) -> ExportedProgram:
        signature = self._program.graph_signature
        for node in self._graph.find_nodes(op="placeholder"):
            if not node.users and node in self._constants.data:
                self._graph.erase_node(node)
        signature.input_specs = [self._specs[n] for n in self._graph.nodes if n.op == "placeholder"]
        needed = {spec.target for spec in signature.input_specs}
        for home in (self._program.state_dict, self._program.constants):
            for name in set(home) - needed:
                del home[name]
        for spec, result in zip(signature.output_specs, self._results(), strict=True):
            if isinstance(result, Node):
                spec.arg = type(spec.arg)(result.name)
        results = map_arg(tuple(self._results()), self._fake)
        self._graph.output_node().meta["val"] = results
        self._program.graph_module.recompile()
        return self._program


def _is_given(spec: InputSpec) -> bool:
    return spec.kind == InputKind.USER_INPUT
