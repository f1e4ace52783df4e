"""What a rewrite changes the graph with."""

import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.export.graph_signature import InputKind
from torch.fx import Node
from torch.fx.node import map_arg

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import stored
from xnnconfigs.claims.claim import Denial
from xnnconfigs.compat.names import assert_scalar, tree_leaves
from xnnconfigs.core import marks
from xnnconfigs.core.composite import DEFINITIONS, Composite
from xnnconfigs.core.sizes import Size, size_of
from xnnconfigs.pipeline.prepare.settings import RewriteSettings
from xnnconfigs.pipeline.prepare.workspace import Workspace
from xnnconfigs.quantization.plan import Choice, NodePlan

aten = torch.ops.aten
T = TypeVar("T")
_CONTIGUOUS = {"memory_format": torch.contiguous_format}


class GraphEditor:
    """A private, functional copy of the program. New nodes go before the node being rewritten.

    If a rewrite refuses, what it did through these methods is undone.
    """

    def __init__(self, workspace: Workspace, settings: RewriteSettings) -> None:
        self._space = workspace
        self._settings = settings

    def call(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        """Adds a call to an ATen op, or to an `operator` function on sizes.

        Within one rewrite, the same call gives the same node, so layers share their work.
        """
        add = partial(self._space.add_call, op, args, kwargs)
        is_random = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        return add() if is_random else self.once((op, repr(args), repr(kwargs)), add)

    def trace(self, function: Callable[..., Any], *args: Any) -> Any:
        """Adds the calls that a PyTorch function makes, and returns the nodes of its results.

        Nodes among `args` reach it as tensors or sizes. It must not write to a tensor.
        """
        operands = list(dict.fromkeys(each for each in tree_leaves(args) if isinstance(each, Node)))

        def called(*values: Any) -> Any:
            return function(*map_arg(args, dict(zip(operands, values, strict=True)).__getitem__))

        traced = self._space.traced(called, operands)
        nodes: dict[Node, Any] = dict(
            zip(traced.find_nodes(op="placeholder"), operands, strict=True)
        )
        for step in traced.nodes:
            if step.op == "get_attr":
                raise ValueError("a traced function gets its constants from graph.constant")
            if step.op == "call_function":
                op = aten.reshape.default if step.target is aten.view.default else step.target
                given, named = map_arg((step.args, step.kwargs), nodes.__getitem__)
                nodes[step] = self.call(op, *given, **named)
        return map_arg(traced.output_node().args[0], nodes.__getitem__)

    def cast(self, x: Node, dtype: torch.dtype | None) -> Node:
        """Adds a cast, unless x has that dtype."""
        return x if fx.dtype(x) == dtype else self.call(aten._to_copy.default, x, dtype=dtype)

    def with_rank(self, x: Node, rank: int) -> Node:
        """Adds leading axes of size 1, as broadcasting would."""
        while len(fx.shape(x)) < rank:
            x = self.call(aten.unsqueeze.default, x, 0)
        return x

    def wrap_index(self, index: Node, size: int | Node | None) -> Node:
        """Turns indices that may count from the end of an axis into non-negative ones."""
        from_front = self.call(aten.add.Scalar, index, size)
        return self.call(aten.where.self, self.call(aten.lt.Scalar, index, 0), from_front, index)

    def scan(
        self,
        step: Callable[..., Sequence[torch.Tensor]],
        carry: Sequence[Node],
        inputs: Sequence[Node],
        shared: Sequence[Node] = (),
    ) -> list[Node]:
        """Adds a loop over the first axis of `inputs`, which must not be empty.

        `step(*carry, *rows, *shared)` is a PyTorch function. It returns the next carry, and then
        any further results, which are stacked. The runtime needs fixed shapes for both.
        """
        operands = (  # They must not share memory.
            [
                self._space.add_call(aten.clone.default, (node,), _CONTIGUOUS)
                if fx.op(node)
                else node
                for node in part
            ]
            for part in (carry, inputs, shared)
        )
        carry, inputs, shared = operands
        examples = [
            *(node.meta["val"] for node in carry),
            *(node.meta["val"].new_empty(node.meta["val"].shape[1:]) for node in inputs),
            *(node.meta["val"] for node in shared),
        ]
        body = self._space.add_function(step, examples)
        loop = self.call(
            torch.ops.higher_order.scan, body, list(carry), list(inputs), tuple(shared)
        )
        return [self.call(operator.getitem, loop, at) for at in range(len(fx.tensors(loop)))]

    def fuse(self, composite: Composite, *args: Any, **kwargs: Any) -> Node:
        """Adds a call to a composite op, or raises the Refusal of its lowering."""
        return self.require_lowered(self.call(composite.op, *args, **kwargs))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Returns `make()`, and remembers the result under `key` for the rest of this rewrite."""
        if key not in self._space.memo:
            self._space.memo[key] = make()
        return self._space.memo[key]

    def constant(self, data: torch.Tensor, like: Node | None = None) -> Node:
        """Adds a constant. It is stored in the same file as the constants that `like` reads."""
        read = [like, *like.all_input_nodes] if like else []
        files = {marks.EXTERNAL_FILE.of(node) for node in read if node.op == "placeholder"}
        file = files.pop() if len(files) == 1 else None
        return self._space.add_constant(data.detach().contiguous(), file)

    def value(self, node: object) -> torch.Tensor | None:
        """Returns the contents of a constant. A buffer that the program writes is no constant."""
        return self._space.constants.data.get(node) if isinstance(node, Node) else None

    def is_own_constant(self, node: Node) -> bool:
        """Whether it is a constant with one reader, and in no .ptd that other programs share."""
        is_constant = node in self._space.constants.data
        return is_constant and len(node.users) == 1 and not marks.EXTERNAL_FILE.of(node)

    def replace(self, old: Node, new: Node) -> None:
        """Points the users of `old` at `new`, for a rewrite that replaces more than its node."""
        for user in old.users:
            self._space.save(user)
        old.replace_all_uses_with(new, lambda user: user is not new)
        self._space.sizes_are_stale |= "unbacked_bindings" in old.meta

    def inline(self, node: Node, number: float) -> None:
        """Gives the users of a size or a number the value that it is known to have."""
        self._space.inline(node, number)

    def refresh_sizes(self) -> None:
        """Infers the data-dependent sizes anew, as the end of each rewrite does."""
        self._space.infer_data_sizes_anew()

    def require_lowered(self, node: Node) -> Node:
        """Returns a new node, or raises the Refusal that would keep it outside the delegate."""
        verdict = self._space.support.lowering_for(node)
        if not verdict:
            raise ValueError(f"no lowering handles {node.target}")
        if isinstance(verdict, Denial):
            raise verdict.refusal
        return node

    def size(self, node: Node, dim: int) -> int | Node | None:
        """Returns an int, or a node that holds the size at run time, or None if none does yet."""
        size = fx.shape(node)[dim]
        if not fx.is_dynamic(size):
            return size
        # The first that holds it, since asking a delegate's tensor would cut the delegate.
        for earlier in self._space.graph.nodes:
            if earlier is self._space.anchor:
                break
            held = earlier.meta.get("val")
            if isinstance(held, torch.SymInt) and size_of(held) == size:
                return earlier
            if isinstance(held, torch.Tensor) and size in fx.shape(earlier):
                return self.call(aten.sym_size.int, earlier, fx.shape(earlier).index(size))
        return None

    def may_be_empty(self, node: Node, dim: int) -> bool:
        """Whether the data, or an input whose dynamic axis starts at 0, can leave an axis empty."""
        size = fx.shape(node)[dim]
        return size == 0 or self._space.constants.ranges(node).may_be_empty(size)

    def sizes(self, node: Node) -> list[int | Node | None]:
        """Returns the `size` of each axis."""
        return [self.size(node, dim) for dim in range(len(fx.shape(node)))]

    def promise(
        self, node: Node, least: int | None = None, most: int | None = None, symbol: Size = None
    ) -> None:
        """Promises the range of a size, or of a `symbol` in a shape, as torch._check does."""
        space = self._space
        if fx.tensors(node):
            holder = next(n for n in (node, *node.users) if fx.dtype(n) and symbol in fx.shape(n))
            node = space.add_after(holder, aten.sym_size.int, fx.shape(holder).index(symbol))
            space.infer(node)
        for compare, limit in ((operator.ge, least), (operator.le, most)):
            if limit is None:
                continue
            condition = space.add_after(node, compare, limit)
            space.infer(condition)
            assertion = space.add_after(condition, assert_scalar, "a size is out of range")
            if node in space.made:  # Inferring narrows the symbol, so it must not be the caller's.
                space.infer(assertion)
        space.sizes_are_stale = True

    def size_bound(self, name: str, proven: int | None) -> int | None:
        """Returns the user's bound for an unbacked size. One number bounds all that have none."""
        bounds = self._settings.size_bounds
        if isinstance(bounds, Mapping):
            return bounds.get(name)
        return None if proven else bounds

    def requested_quantization(self, node: Node) -> str | None:
        """Returns the format that `quantize` and `keep_float` ask for at this node."""
        return self._settings.quantization.format_of(node)

    def is_state(self, node: Node) -> bool:
        """Whether a node is a buffer or input that the program writes."""
        return node in self._space.constants.state

    def final_state(self, state: Node) -> Node:
        """Returns the node whose value the state holds after a call."""
        return fx.results(self._space.graph)[self._place_of(state)]

    def set_state(self, state: Node, final: Node) -> None:
        """Makes `final` the value that the state holds after a call."""
        output, results = self._space.graph.output_node(), fx.results(self._space.graph)
        results[self._place_of(state)] = final
        self._space.save(output)
        output.args = (tuple(results),)

    def reshape_state(self, buffer: Node, change: Callable[[torch.Tensor], torch.Tensor]) -> bool:
        """Stores a buffer in another shape or dtype; False if a caller or method relies on it.

        The rewrite must then adapt the buffer's users, and call `set_state`.
        """
        program, spec = self._space.program, self._space.specs[buffer]
        if spec.kind != InputKind.BUFFER or not spec.target or marks.SHARED_STATE.of(buffer):
            return False
        data = change(stored(program, spec.target)).contiguous()
        home: dict[str, Any] = program.state_dict if spec.persistent else program.constants
        self._space.on_refusal(partial(home.update, {spec.target: home[spec.target]}))
        self._space.save(buffer)
        home[spec.target] = data
        buffer.meta["val"] = self._space.fake(data)
        return True

    def split_state(
        self, buffer: Node, parts: Sequence[Callable[[torch.Tensor], torch.Tensor]]
    ) -> list[Node]:
        """As `reshape_state`, into several buffers, of which `buffer` becomes the first.

        It returns them, or none if a caller or method relies on the buffer.
        """
        target = self._space.specs[buffer].target
        whole = stored(self._space.program, target) if target else None
        if whole is None or not self.reshape_state(buffer, parts[0]):
            return []
        return [buffer, *(self._space.add_state(buffer, part(whole)) for part in parts[1:])]

    @property
    def is_lossy(self) -> bool:
        """Whether `quantize` or `half_math` applies to this graph."""
        return self._settings.is_lossy

    @property
    def lowers_loops(self) -> bool:
        """Whether the body of a `scan` is rewritten and quantized too, as it is in `lower`."""
        return self._space.links_loops

    def is_enabled(self, name: str) -> bool:
        """Whether the user has named a config in `enable`, even if it is on by default."""
        return name in self._settings.enabled

    def explain_state(self, state: Node, reason: str) -> None:
        """Tells the report why all of a cache is read. A Refusal does not undo this."""
        marks.READ_WHOLE.put(state, reason)

    def declare_threshold(self, position: int) -> None:
        """Says that this rewrite works differently from some position on, as past a window.

        `verify` and the command `lower` then step over that position.
        """
        self._space.thresholds.append(position)
        self._space.on_refusal(self._space.thresholds.pop)

    def name_helpers(self, name: str) -> None:
        """Names the calls added so far, other than composites, for the report and for `strict=`."""
        for node in self._space.added:
            if fx.op(node) not in DEFINITIONS:
                node.meta["torch_fn"] = (name, f"function.{name}")

    def allow_in_place(self, write: Node) -> Node:
        """Lets `lower` run an index_put in place: it has one 1-D index, never negative."""
        self._space.save(write)
        marks.IN_PLACE.put(write, True)
        return write

    def _place_of(self, state: Node) -> int:
        targets = [spec.target for spec in self._space.program.graph_signature.output_specs]
        return targets.index(self._space.constants.state[state])


def plan_at(graph: GraphEditor, node: Node) -> tuple[NodePlan | None, Choice | None]:
    """What the plan has for a node, and for its weight."""
    space = graph._space  # noqa: SLF001
    planned = space.planned.get(node)
    return planned, space.choices[planned.layer.weight] if planned and planned.layer else None
