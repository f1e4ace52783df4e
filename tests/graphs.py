"""Graphs for the unit tier, as a rewrite gets them. Nothing here is lowered."""

import math
from functools import cache

import hypothesis
import torch
from torch.fx import Node

from tests.helpers import export, selection
from xnnconfigs import fx
from xnnconfigs.analysis.constants import called_with
from xnnconfigs.analysis.evaluation import Snapshot
from xnnconfigs.analysis.graph import behind
from xnnconfigs.configs.samples import Net
from xnnconfigs.core.split import Split
from xnnconfigs.pipeline.prepare.editor import GraphEditor
from xnnconfigs.pipeline.prepare.functional import functional_copy
from xnnconfigs.pipeline.prepare.run import normalize
from xnnconfigs.pipeline.prepare.settings import RewriteSettings
from xnnconfigs.pipeline.prepare.workspace import Workspace
from xnnconfigs.quantization.calibration.samples import Sample
from xnnconfigs.quantization.model import Method

law = hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
_selection = cache(selection)


class Traced:
    """With `parts`, which are layers and buffers, the function takes their module first."""

    def __init__(self, function, *inputs, dynamic=None, **parts):
        model = Net(function, **parts).requires_grad_(False) if parts else function
        self.program = functional_copy(export(model, *inputs, dynamic=dynamic))
        self.space = Workspace(self.program, _selection())
        normalize(self.space)
        self.editor = GraphEditor(self.space, RewriteSettings())
        self.graph, self.example = self.space.graph, inputs
        self.inputs = self.graph.find_nodes(op="placeholder")[-len(inputs) :]
        self.results = fx.results(self.graph)

    @classmethod
    def of_inputs(cls, *inputs, dynamic=None):
        """An empty graph, for `add`."""
        return cls(lambda *x: x[0].clone(), *inputs, dynamic=dynamic)

    def add(self, function):
        return self.editor.trace(function, *self.inputs)

    def value(self, node, *inputs):
        values = self.space.constants.data | dict(
            zip(self.inputs, inputs or self.example, strict=True)
        )
        for step in behind(node, lambda n: n.all_input_nodes) if isinstance(node, Node) else ():
            if step not in values:
                values[step] = called_with(step, values.__getitem__)
        return values.get(node, node)

    @property
    def snapshot(self):
        return Snapshot.of(self.program)

    def method(self, *calls):
        samples = [Sample(*each) for each in enumerate(calls or [list(self.example)], 1)]
        return Method("forward", self.snapshot, Split(samples), [list(self.example)])


def calls_of(graph, name):
    return [node for node in graph.nodes if node.op == "call_function" and name in str(node.target)]


def integers(*shape):
    return torch.zeros(shape, dtype=torch.long)


def spelled(source, **names):
    """A function from its source, so that tests can list or generate expressions."""
    return eval(source, {"torch": torch, "F": torch.nn.functional, "math": math, **names})
