"""Gives each node to the first config that takes it, and keeps the reason when none does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.builder import Builder
from xnnconfigs.builder.graph import ops_behind
from xnnconfigs.config import Config
from xnnconfigs.errors import blamed_on
from xnnconfigs.partition import lowerings, upstream
from xnnconfigs.partition.operands import Operands
from xnnconfigs.partition.standins import standing_in
from xnnconfigs.refusal import Cause, Refusal
from xnnconfigs.registry import STOCK
from xnnconfigs.selection import Selection


@dataclass(frozen=True, eq=False)
class Claim:
    config: Config
    node: Node
    nodes: Sequence[Node]  # With those that must be in the same delegate.


@dataclass(frozen=True)
class Denial:
    config: str | None
    refusal: Refusal


class Judge:
    """Answers for the nodes of one program. It changes none of them until `claims`."""

    def __init__(
        self, selection: Selection, program: ExportedProgram, constants: Mapping[Node, torch.Tensor]
    ) -> None:
        self._selection, self._program, self._constants = selection, program, constants
        self._policies = selection.active("policy")
        self.denials: dict[Node, Denial] = {}
        self.swayed: list[str] = []  # A policy's name, each time that it changed a verdict.

    def by_policy(self, scope: str, subject: Any, verdict: Refusal | None) -> Denial | None:
        author = None
        for policy in (p for p in self._policies if p.scope == scope):
            with blamed_on(str(policy), f"on {subject}"):
                try:
                    changed = policy.body(subject, verdict)
                except Refusal as raised:
                    changed = raised
                if not isinstance(changed, Refusal | None):
                    raise TypeError(f"it returned {changed!r}, not a Refusal or None")
            if changed is not verdict:
                author, verdict = policy.name, changed
                self.swayed.append(policy.name)
        return Denial(author, verdict) if verdict else None

    def lowering_for(self, node: Node) -> Claim | Denial | None:
        """The verdict of the lowerings alone. None if there is none for the op."""
        configs = [c for c in self._selection.candidates(node) if c.kind == "lowering"]
        return self._decide(node, configs, {}) if configs else None

    def accepts(self, node: Node) -> bool:
        configs = self._selection.candidates(node)
        if isinstance(self.lowering_for(node), Claim):
            return True
        with standing_in([node, *node.all_input_nodes]):
            answers = {(c, node): self._ask(c, node) for c in configs if c.kind == "upstream"}
        return isinstance(self._decide(node, configs, answers), Claim)

    def claims(self, graph: Graph) -> list[Claim]:
        calls = [n for n in graph.nodes if self._selection.candidates(n)]
        claims: list[Claim] = []
        taken: set[Node] = set()

        def take(claim: Claim) -> None:
            claims.append(claim)
            taken.update(claim.nodes)

        verdicts = {n: self.lowering_for(n) for n in calls}
        quantized = any(map(fx.is_quantization, graph.nodes))
        asked = [n for n in calls if quantized or not self._leads(verdicts[n], n)]
        with standing_in(graph.nodes):
            answers = {
                (config, node): self._ask(config, node)
                for node in asked
                for config in self._selection.candidates(node)
                if config.kind == "upstream"
            }
        for node in asked if quantized else ():  # Only upstream has statically quantized kernels.
            configs = [c for c in self._selection.candidates(node) if c.kind == "upstream"]
            verdict = self._decide(node, configs, answers) if configs else None
            if _is_quantized(verdict) and len(verdict.nodes) > 1:
                take(verdict)
        for node in reversed(calls):  # From the back, so that a user absorbs its constants.
            verdict = verdicts[node]
            if node in taken:
                continue
            if not self._leads(verdict, node):
                verdict = self._decide(node, self._selection.candidates(node), answers)
            if isinstance(verdict, Claim) and verdict.config.kind == "upstream":
                # A fused activation may be a lowering's already.
                own = [n for n in verdict.nodes if n not in taken or n.op != "call_function"]
                take(Claim(verdict.config, node, own))
            elif isinstance(verdict, Claim):
                take(verdict)
            elif verdict:
                self.denials[node] = verdict
        return claims

    def _leads(self, verdict: Claim | Denial | None, node: Node) -> bool:
        """Whether a lowering takes the node before any upstream config has a turn."""
        return isinstance(verdict, Claim) and verdict.config is self._selection.candidates(node)[0]

    def _decide(
        self, node: Node, configs: list[Config], answers: Mapping[Any, Sequence[Node] | None]
    ) -> Claim | Denial:
        if denial := self.by_policy("node", node, upstream.size_refusal(node)):
            return Denial(denial.config or configs[0].name, denial.refusal)
        denials: list[Denial] = []
        off: list[tuple[Config, Refusal]] = []
        for config in configs:
            if refusal := self._selection.switched_off(config, node):
                off.append((config, refusal))
                continue
            if config.plugin == STOCK and any(d.refusal.cause is not Cause.DTYPE for d in denials):
                continue  # What a lowering cannot get right, stock's visitor gets wrong.
            if config.kind == "lowering":
                answer = self._dry_run(config, node)
            else:
                answer = _upstream_answer(node, answers.get((config, node)))
            if not isinstance(answer, Refusal):
                return Claim(config, node, answer)
            denials.append(Denial(config.name, answer))
        for config, refusal in off:  # One that is off is to blame only if it would take the node.
            answer = self._dry_run(config, node) if config.kind == "lowering" else ()
            if isinstance(answer, Refusal):
                denials.append(Denial(config.name, answer))
            elif not denials or (answer and not self._selection.is_on(config)):
                return Denial(config.name, refusal)
        return denials[0]

    def _dry_run(self, config: Config, node: Node) -> Sequence[Node] | Refusal:
        operands, builder = Operands(self._constants), Builder(fx.ranges(node))
        values = lowerings.apply(config, builder, node, operands)
        if isinstance(values, Refusal):
            return values
        ops = ops_behind(value._tensor for value in values.values())
        quantized = any(op.outputs[0].row_quantized for op in ops)
        needed = ConfigPrecisionType.DYNAMIC_QUANT if quantized else ConfigPrecisionType.FP32
        if needed not in self._selection.precisions:
            return upstream.precision_refusal()
        return list(dict.fromkeys([*operands.absorbed(node), node, *values]))

    def _ask(self, config: Config, node: Node) -> Any:
        if not self._selection.is_on(config):
            return None
        instance = self._selection.instances[config]
        with blamed_on(str(config), f"on {fx.op_name(node)} (node {node.name})"):
            if instance.check_constraints(node, self._program):
                nodes = instance.get_node_and_deps(node, self._program)
                if nodes:
                    return lowerings.shape_refusal(nodes) or nodes
        return upstream.explain(instance, node) if not fx.is_quantization(node) else None


def _upstream_answer(node: Node, answer: Any) -> Sequence[Node] | Refusal:
    if not answer:
        return upstream.unclaimed_refusal(node)
    return answer if isinstance(answer, Refusal) else upstream.empty_refusal(node) or answer


def _is_quantized(verdict: Any) -> TypeGuard[Claim]:
    return isinstance(verdict, Claim) and any(map(fx.is_quantization, verdict.nodes))
