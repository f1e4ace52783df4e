"""The plan while the planner's steps work on it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

from torch.fx import Node

from xnnconfigs.analysis.graph import operands_of
from xnnconfigs.quantization.model import Layer, Method, Weight
from xnnconfigs.quantization.plan import Choice, Conversion, NodePlan, Plan


@dataclass
class PlanBuilder:
    earlier: Plan
    """Of the methods before these. Its weights stay as they are, so they are stored once."""
    methods: list[Method]
    layers: list[Layer]
    choices: dict[Weight, Choice] = field(default_factory=dict)
    nodes: dict[Node, NodePlan] = field(default_factory=lambda: defaultdict(NodePlan))
    used: Counter[str] = field(default_factory=Counter)
    estimated_bytes: int = 0
    upgraded_bytes: int = 0

    def __post_init__(self) -> None:
        self.choices = dict(self.earlier.choices)

    @property
    def open_weights(self) -> list[Weight]:
        """Those that no earlier method has settled."""
        read = dict.fromkeys(layer.weight for layer in self.layers)
        return [weight for weight in read if weight not in self.earlier.choices]

    def layers_of(self, method: Method) -> list[Layer]:
        return [layer for layer in self.layers if layer.method is method]

    def choose(self, weight: Weight, **changes: Any) -> None:
        self.choices[weight] = replace(self.choices[weight], **changes)

    def plan_node(self, node: Node, **changes: Any) -> None:
        self.nodes[node] = replace(self.nodes[node], **changes)

    def convert(self, operand: Node, reader: Node, conversion: Conversion) -> None:
        indices = [at for at, each in enumerate(operands_of(reader)) if each is operand]
        operands = {**self.nodes[reader].operands, **dict.fromkeys(indices, conversion)}
        self.plan_node(reader, operands=MappingProxyType(operands))

    def finished(self) -> Plan:
        for layer in self.layers:
            if self.choices[layer.weight].format:
                self.plan_node(layer.node, layer=layer)
        nodes = {
            method: MappingProxyType(
                {n.name: self.nodes[n] for n in method.model.graph.nodes if n in self.nodes}
            )
            for method in self.methods
        }
        return Plan(
            MappingProxyType(self.choices),
            MappingProxyType({**self.earlier.nodes, **nodes}),
            MappingProxyType(+self.used),
            self.estimated_bytes,
            self.upgraded_bytes,
        )
