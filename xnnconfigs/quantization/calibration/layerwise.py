"""Takes all samples through a method side by side, from one layer to the next.

So each layer is rounded for the inputs that the layers before it, already rounded, will give it.
Only the tensors between two layers are held.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.quantization.calibration.evaluation import QuickEvaluator, evaluated, needed_for
from xnnconfigs.quantization.calibration.samples import Calls

Values = dict[Node, Any]
Compute = Callable[[Node, int, Mapping[Node, Any]], Any]
"""Gets a node, the number of a call, and that call's values. Gives the node's result."""
_MOST_BYTES = 2**29


class Layerwise:
    """One run of all calls, which halts before each of the `stops`."""

    def __init__(
        self,
        model: Snapshot,
        calls: Calls,
        stops: Collection[Node],
        compute: Compute = lambda node, number, values: evaluated(node, values),
    ) -> None:
        self._compute = compute
        needed = needed_for(model, stops)
        self._nodes = [n for n in model.graph.nodes if n in needed and n.op == "call_function"]
        self._index = {node: at for at, node in enumerate(self._nodes)}
        self._done = 0
        self._last_read = {x: node for node in self._nodes for x in node.all_input_nodes}
        results = fx.results(model.graph)
        finals = {state: results[at] for at, state in model.updated.items()}
        halts = sorted(self._index[stop] for stop in stops)
        self._finals = {s: f for s, f in finals.items() if self._is_local(s, f, halts, stops)}
        self._carried = {state: model.stored.get(state) for state in self._finals}
        attributes = model.graph.find_nodes(op="get_attr")
        shared = {node: getattr(model.owner, str(node.target)) for node in attributes}
        shared |= {n: x for n, x in model.stored.items() if n not in finals}
        recorded = _recorded(model, calls, finals.keys() - self._finals.keys())
        self.values: list[Values] = [
            shared | dict(zip(model.inputs, call, strict=True)) | state
            for call, state in zip(calls, recorded, strict=False)
        ]

    def advance_to(self, stop: Node) -> None:
        """Runs each call up to, and without, that node."""
        nodes, self._done = self._nodes[self._done : self._index[stop]], self._index[stop]
        passed = set(nodes)
        written = {state: final for state, final in self._finals.items() if final in passed}
        finals = set(written.values())
        for number, values in enumerate(self.values):
            values |= {state: self._carried[state] for state in written}
            for node in nodes:
                values[node] = self._compute(node, number, values)
                if node in finals:
                    self._carried |= {s: values[node] for s, f in written.items() if f is node}
                for operand in (node, *node.all_input_nodes):
                    if self._last_read.get(operand, node) is node:
                        del values[operand]
        for state in written:
            del self._carried[state]

    def _is_local(
        self, state: Node, final: Node, halts: list[int], stops: Collection[Node]
    ) -> bool:
        """Whether it is read and then written between two halts, so one call can hand it on."""
        readers = [self._index[user] for user in state.users if user in self._index]
        if final not in self._index or not readers or any(user in stops for user in state.users):
            return False
        first, last = sorted((min(readers), self._index[final]))
        return not any(first < halt <= last for halt in halts)


def _recorded(model: Snapshot, calls: Calls, states: Collection[Node]) -> list[Values]:
    """The state that each call starts from in the float model, for as many as fit in memory."""
    if not states:
        return [{} for _ in calls]
    size = sum(model.stored[state].nbytes for state in states if state in model.stored)
    shared: dict[str, Any] = {}
    evaluator, found = QuickEvaluator(model, None, (), shared), []
    for call in calls[: max(_MOST_BYTES // max(size, 1), 1)]:
        names = {state: model.buffers.get(state, state.name) for state in states}
        found.append({s: shared.get(name, model.stored.get(s)) for s, name in names.items()})
        evaluator.call(call)
    return found
