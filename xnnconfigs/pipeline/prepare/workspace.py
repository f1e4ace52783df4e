"""The program while it is rewritten: adding nodes, keeping their shapes true, and undoing."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import (
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import compute_unbacked_bindings
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.graph import is_result
from xnnconfigs.analysis.program_state import Constants, note_contents
from xnnconfigs.claims.support import SupportChecker
from xnnconfigs.compat.names import (
    FakeTensorMode,
    assert_scalar,
    detect_fake_mode,
    enable_python_dispatcher,
    forget_unbacked_sizes,
)
from xnnconfigs.core import marks
from xnnconfigs.core.widened import Widened, plain
from xnnconfigs.quantization.model import Weight
from xnnconfigs.quantization.plan import Choice, NodePlan
from xnnconfigs.registry.selection import Selection

_PROVENANCE = ("stack_trace", "nn_module_stack", "torch_fn")
_BINDINGS = "unbacked_bindings"


class Workspace:
    """A private, functional copy of the program. New nodes go before `anchor`."""

    def __init__(
        self, program: ExportedProgram, selection: Selection, links_loops: bool = False
    ) -> None:
        self.links_loops = links_loops
        self.program = program
        self.graph = program.graph
        self.selection = selection
        self.constants = Constants(program)
        self.constants.note_small_contents()
        self.support = SupportChecker(selection, program, self.constants)
        placeholders = self.graph.find_nodes(op="placeholder")
        self.specs = dict(zip(placeholders, program.graph_signature.input_specs, strict=True))
        self.anchor: Node = self.graph.output_node()
        self.memo: dict[Hashable, Any] = {}  # What the current rewrite has made so far.
        self.made: set[Node] = set()
        self.added: list[Node] = []  # By the current attempt.
        self.thresholds: list[int] = []
        self.planned: Mapping[Node, NodePlan] = {}  # While the quantizer's plan is applied.
        self.choices: Mapping[Weight, Choice] = {}
        self.sizes_are_stale = False
        self._given_numbers: set[Node] = set()  # Their values are still those for a symbol.
        fakes = [node.meta.get("val") for node in self.graph.nodes]
        self._mode = detect_fake_mode(fakes) or FakeTensorMode()
        self._undo: list[Callable[[], object]] = []

    @contextmanager
    def attempt(self, node: Node) -> Iterator[None]:
        """One call of a rewrite. If an exception ends it, the graph is as it was."""
        self.anchor = node
        self._undo, self.added = [], []
        known = len(self.memo)
        for near in (node, *node.all_input_nodes, *node.users):  # It may edit these by hand.
            self.save(near)
        try:
            yield
        except Exception:
            for undo in reversed(self._undo):
                undo()
            while len(self.memo) > known:
                self.memo.popitem()
            raise

    def on_refusal(self, undo: Callable[[], object]) -> None:
        self._undo.append(undo)

    def save(self, node: Node) -> None:
        """Call it before changing a node."""
        target, args, kwargs, meta = node.target, node.args, node.kwargs, dict(node.meta)

        def restore() -> None:
            node.target, node.args, node.kwargs, node.meta = target, args, kwargs, meta

        self.on_refusal(restore)

    def add_call(
        self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Node:
        with self.graph.inserting_before(self.anchor):
            node = self.graph.call_function(op, args, kwargs)
        self.on_refusal(partial(self._erase, node))
        node.meta |= {key: self.anchor.meta[key] for key in _PROVENANCE if key in self.anchor.meta}
        self.infer(node)
        self.made.add(node)
        self.added.append(node)
        self.sizes_are_stale |= _BINDINGS in node.meta
        return node

    def add_after(self, earlier: Node, op: Callable[..., Any], *args: Any) -> Node:
        """Adds `op(earlier, *args)`, and leaves its value to be inferred."""
        with self.graph.inserting_after(earlier):
            node = self.graph.call_function(op, (earlier, *args))
        self.on_refusal(partial(self._erase, node))
        node.meta["val"] = None
        return node

    def add_function(self, function: Callable[..., Any], examples: list[torch.Tensor]) -> Node:
        """Traces the body of a loop."""
        with self._mode:
            fresh = [torch.empty(example.shape, dtype=example.dtype) for example in examples]
        body = make_fx(lambda *tensors: function(*tensors), tracing_mode="symbolic")(*fresh)
        owner = self.program.graph_module
        name = next(n for i in count() if not hasattr(owner, n := f"loop_body_{i}"))
        owner.add_submodule(name, body)
        self.on_refusal(partial(owner.delete_submodule, name))
        with self.graph.inserting_before(self.anchor):
            node = self.graph.get_attr(name)
        self.on_refusal(partial(self._erase, node))
        return node

    def traced(self, function: Callable[..., Any], operands: list[Node]) -> Graph:
        """Returns the ATen calls that a function makes on the values of these nodes."""
        with self._mode, enable_python_dispatcher():
            values = [node.meta["val"] for node in operands]
            return make_fx(lambda *given: function(*given), pre_dispatch=True)(*values).graph

    def add_constant(self, data: torch.Tensor, file: str | None) -> Node:
        """One that nothing comes to read is dropped at the end."""
        suffix = str(len(self.specs))
        if file:  # Other programs find it in that file by its name, so that follows its contents.
            suffix = _digest(data)
        # The signature lists parameters, then buffers, then constants.
        earlier = [InputKind.PARAMETER, InputKind.BUFFER]
        if not file:
            earlier += [InputKind.CONSTANT_TENSOR, InputKind.CUSTOM_OBJ, InputKind.TOKEN]
        first = next(
            n for n in self.graph.nodes if n not in self.specs or self.specs[n].kind not in earlier
        )
        with self.graph.inserting_before(first):
            node = self.graph.placeholder(f"c_xnnconfigs_{suffix}")
        name = node.target = node.name
        while name in self.program.constants or name in self.program.state_dict:
            name += "_"
        node.meta["val"] = self.fake(data)
        note_contents(node, data)
        self.constants.data[node] = data
        if file:  # A trace keeps the marks of a buffer, and drops those of a plain constant.
            marks.EXTERNAL_FILE.put(node, file)
            self.specs[node] = InputSpec(InputKind.BUFFER, TensorArgument(node.name), name, True)
            self.program.state_dict[name] = data
        else:
            self.specs[node] = InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name)
            self.program.constants[name] = data
        return node

    def add_state(self, sibling: Node, data: torch.Tensor) -> Node:
        """A mutable buffer beside another, and named after it. It keeps its value for now."""
        data = data.contiguous()
        model, specs = self.specs[sibling], self.program.graph_signature.output_specs
        home: dict[str, Any] = (
            self.program.state_dict if model.persistent else self.program.constants
        )
        taken = {*self.program.state_dict, *self.program.constants}
        name = next(n for i in count(1) if (n := f"{model.target}_part{i}") not in taken)
        with self.graph.inserting_after(sibling):
            node = self.graph.placeholder(f"{sibling.name}_part")
        node.target = node.name
        node.meta["val"] = self.fake(data)
        home[name] = data
        argument = TensorArgument(node.name)
        self.specs[node] = InputSpec(InputKind.BUFFER, argument, name, model.persistent)
        self.constants.state[node] = name
        output, results = self.graph.output_node(), fx.results(self.graph)
        index = [spec.target for spec in specs].index(model.target) + 1

        def undo() -> None:
            del specs[index], home[name], self.specs[node], self.constants.state[node]
            self._erase(node)

        self.on_refusal(undo)
        self.save(output)
        specs.insert(index, OutputSpec(OutputKind.BUFFER_MUTATION, argument, name))
        output.args = ((*results[:index], node, *results[index:]),)
        return node

    def fake(self, data: torch.Tensor) -> torch.Tensor:
        return self._mode.from_tensor(data, static_shapes=True)

    def infer(self, node: Node) -> None:
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        with self._mode, enable_python_dispatcher():
            node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]
        node.meta.pop(_BINDINGS, None)
        if bindings := compute_unbacked_bindings(self._mode.shape_env, node.meta["val"]):
            node.meta[_BINDINGS] = bindings

    def inline(self, node: Node, number: float) -> None:
        """Its readers get the number itself."""
        for user in list(node.users):
            self.save(user)
            user.args, user.kwargs = map_arg(
                (user.args, user.kwargs), lambda n: number if n is node else n
            )
            self._given_numbers.add(user)
        node.meta.pop(_BINDINGS, None)
        self.sizes_are_stale = True

    def tidy(self) -> None:
        """Ends a rewrite."""
        self.memo.clear()
        self.constants.forget_folds()
        self._undo = []
        self._drop_repeated_assertions()
        self._drop_unused_tensors()
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and not node.is_impure(False):
                self.graph.erase_node(node)
        if self.sizes_are_stale:
            self.infer_data_sizes_anew()
        self.sizes_are_stale = False

    def finish(self) -> ExportedProgram:
        """Brings the signature and the stored tensors in line with the graph."""
        signature = self.program.graph_signature
        for node in self.graph.find_nodes(op="placeholder"):
            if not node.users and node in self.constants.data:
                self.graph.erase_node(node)
        self._name_by_contents()
        signature.input_specs = [self.specs[n] for n in self.graph.nodes if n.op == "placeholder"]
        needed = {spec.target for spec in signature.input_specs}
        for home in (self.program.state_dict, self.program.constants):
            for name in set(home) - needed:
                del home[name]
            for name, tensor in home.items():
                if isinstance(tensor, Widened):  # It stays float, and ExecuTorch needs its bytes.
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    wide = plain(tensor)
                    home[name] = torch.nn.Parameter(wide, False) if is_parameter else wide
        results = fx.results(self.graph)
        for spec, result in zip(signature.output_specs, results, strict=True):
            if isinstance(result, Node):
                spec.arg = type(spec.arg)(result.name)
        self.graph.output_node().meta["val"] = map_arg(tuple(results), self._value)
        self.program.graph_module.recompile()
        return self.program

    def _name_by_contents(self) -> None:
        """The runtime finds a .ptd's tensors by name, and must not find another model's."""
        for node in self.graph.find_nodes(op="placeholder"):
            spec = self.specs[node]
            if marks.EXTERNAL_FILE.of(node) != marks.OUR_FILE or node not in self.constants.data:
                continue
            is_listed = spec.target in self.program.state_dict
            home: dict[str, Any] = self.program.state_dict if is_listed else self.program.constants
            name = f"{spec.target}_{_digest(self.constants.data[node])}"
            home[name], spec.target = home[str(spec.target)], name

    def _erase(self, node: Node) -> None:
        for user in list(node.users):  # The anchor or a neighbour, which is restored later.
            user.replace_input_with(node, self.anchor)
        self.graph.erase_node(node)

    def _value(self, node: Node) -> Any:
        if node.op == "get_attr":
            return getattr(self.program.graph_module, str(node.target))
        return node.meta.get("val")

    def _drop_repeated_assertions(self) -> None:
        asserted = set()
        for node in self.graph.find_nodes(op="call_function", target=assert_scalar):
            condition = node.args[0]
            if condition in asserted:
                self.graph.erase_node(node)
            asserted.add(condition)

    def _drop_unused_tensors(self) -> None:
        """With the assertions on them, which must not keep them alive."""
        needed = {node for node in self.graph.nodes if _BINDINGS in node.meta}
        for node in reversed(self.graph.nodes):
            if node.target is not assert_scalar and (node.is_impure(False) or node in needed):
                needed.update([node, *node.all_input_nodes])
        doomed: dict[Node, None] = {}
        for node in self.graph.nodes:
            if node not in needed and (fx.tensors(node) or doomed.keys() & node.all_input_nodes):
                doomed[node] = None
        for node in reversed(doomed):
            self.graph.erase_node(node)

    def infer_data_sizes_anew(self) -> None:
        """With new symbols, since the old ones are the caller's."""
        for node in self.graph.nodes:
            forget_unbacked_sizes(node.meta.get("val"))
        changed: set[Node] = set()
        has_numbers = bool(self._given_numbers)
        for node in list(self.graph.nodes):
            is_stale = _BINDINGS in node.meta or node in self._given_numbers
            if not is_stale and changed.isdisjoint(node.all_input_nodes):
                continue
            changed.add(node)
            if node.op == "call_function":
                self.infer(node)
                if has_numbers:
                    self._drop_if_settled(node)
        self._given_numbers = set()

    def _drop_if_settled(self, node: Node) -> None:
        if isinstance(node.meta["val"], int | float) and not is_result(node):
            self.inline(node, node.meta["val"])
            self.graph.erase_node(node)
        elif node.meta["val"] is None and not node.all_input_nodes:
            self.graph.erase_node(node)


def _digest(data: torch.Tensor) -> str:
    contents = plain(data).contiguous().flatten().view(torch.uint8).numpy()
    return hashlib.sha256(contents.data).hexdigest()[:16]
