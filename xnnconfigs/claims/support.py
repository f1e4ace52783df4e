"""Puts each node to its configs, and keeps the reason when none takes it.

1. Upstream configs take the statically quantized ops, since only they have such kernels.
2. For each other node, the policies may refuse it, or lift the refusal of its sizes.
3. Its configs then take turns, as precedence.py says.
4. What an upstream config took is serialized on trial. If that raises, it loses the node.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from torch.export import ExportedProgram
from torch.fx import Graph, Node

from xnnconfigs import fx
from xnnconfigs.analysis.program_state import Constants
from xnnconfigs.builder import Builder
from xnnconfigs.builder.graph import ops_behind
from xnnconfigs.builder.layout import Layout
from xnnconfigs.claims import lowerings
from xnnconfigs.claims.claim import Claim, Denial
from xnnconfigs.claims.operands import Operands
from xnnconfigs.claims.precedence import Answer, Turn, decide
from xnnconfigs.claims.upstream import answers
from xnnconfigs.claims.upstream.standins import standing_in
from xnnconfigs.claims.upstream.subgraph import TrialSerializer
from xnnconfigs.core.config import Config, Lowering, Policy, Scope, Upstream
from xnnconfigs.core.errors import PluginError, blamed_on
from xnnconfigs.core.refusal import Failure, Refusal
from xnnconfigs.registry.order import BUILTIN
from xnnconfigs.registry.selection import Selection


class SupportChecker:
    """Answers for the nodes of one program, and changes none of them."""

    def __init__(
        self, selection: Selection, program: ExportedProgram, constants: Constants
    ) -> None:
        self._selection = selection
        self._program = program
        self._constants = constants
        self._policies = selection.active(Policy)
        self._upstream_answers: dict[tuple[Config, Node], Answer] = {}
        self._trials = TrialSerializer(constants.data)
        self.denials: dict[Node, Denial] = {}
        self.swayed: list[str] = []  # A policy's name, each time that it changed a verdict.

    def lowering_for(self, node: Node) -> Claim | Denial | None:
        """The verdict of the lowerings alone. None if there is none for the op."""
        configs = self._candidates(node, Lowering)
        return self._decide(node, configs) if configs else None

    def accepts(self, node: Node) -> bool:
        """Whether any config takes the node."""
        configs = self._selection.candidates(node)
        if not configs:
            return False
        if isinstance(self.lowering_for(node), Claim):
            return True
        self._ask_upstream([node], standing=[node, *node.all_input_nodes])
        verdict = self._decide(node, configs)
        return isinstance(verdict, Claim) and not self._fails_its_trial(verdict)

    def claims(self, graph: Graph) -> list[Claim]:
        """Shares out a whole graph, and fills `denials`."""
        calls = [node for node in graph.nodes if self._selection.candidates(node)]
        first_choices = self._taken_at_first_turn(calls)
        quantized = any(map(fx.is_quantization, graph.nodes))
        asked = [node for node in calls if quantized or node not in first_choices]
        self._ask_upstream(asked, standing=graph.nodes)
        while True:
            claims = self._statically_quantized(calls) if quantized else []
            claims += self._the_rest(calls, first_choices, claims)
            failed = [claim for claim in claims if self._fails_its_trial(claim)]
            if not failed:
                return claims

    def by_policy(
        self, scope: Scope, subject: Node | Sequence[Node], verdict: Refusal | None
    ) -> Denial | None:
        """Each policy in turn may change the verdict. The last one that does is its author."""
        author = None
        for policy in self._policies:
            if policy.scope != scope:
                continue
            changed = _opinion(policy, subject, verdict)
            if changed is not verdict:
                author, verdict = policy.name, changed
                self.swayed.append(policy.name)
        return Denial(author, verdict) if verdict else None

    def _taken_at_first_turn(self, calls: list[Node]) -> dict[Node, Claim]:
        """For these, no upstream config need be asked."""
        taken = {}
        for node in calls:
            verdict = self.lowering_for(node)
            if isinstance(verdict, Claim) and verdict.config is self._selection.candidates(node)[0]:
                taken[node] = verdict
        return taken

    def _statically_quantized(self, calls: list[Node]) -> list[Claim]:
        claims = []
        for node in calls:
            configs = self._candidates(node, Upstream)
            verdict = self._decide(node, configs) if configs else None
            if not isinstance(verdict, Claim) or len(verdict.nodes) == 1:
                continue
            if any(map(fx.is_quantization, verdict.nodes)):
                claims.append(verdict)
        return claims

    def _the_rest(
        self, calls: list[Node], first_choices: dict[Node, Claim], earlier: list[Claim]
    ) -> list[Claim]:
        taken = {node for claim in earlier for node in claim.nodes}
        claims = []
        for node in reversed(calls):  # From the back, so that a user absorbs its constants.
            if node in taken:
                continue
            verdict = first_choices.get(node) or self._decide(
                node, self._selection.candidates(node)
            )
            if isinstance(verdict, Denial):
                self.denials[node] = verdict
                continue
            if isinstance(verdict.config, Upstream):  # A lowering may have its fused activation.
                own = [n for n in verdict.nodes if n not in taken or n.op != "call_function"]
                verdict = Claim(verdict.config, node, own)
            claims.append(verdict)
            taken.update(verdict.nodes)
        return claims

    def _fails_its_trial(self, claim: Claim) -> bool:
        """A config that fails is taken to have refused the node."""
        if not isinstance(claim.config, Upstream):
            return False
        refusal = self._trials.refusal_of(claim)
        if refusal:
            self._upstream_answers[claim.config, claim.node] = refusal
        return refusal is not None

    def _decide(self, node: Node, configs: list[Config]) -> Claim | Denial:
        if denial := self.by_policy("node", node, answers.size_refusal(node)):
            return Denial(denial.config or configs[0].name, denial.refusal)
        turns = [
            Turn(
                config,
                partial(self._answer, config, node),
                self._selection.switched_off(config, node),
                not self._selection.is_on(config),
            )
            for config in configs
        ]
        return decide(node, turns)

    def _answer(self, config: Config, node: Node) -> Answer:
        if isinstance(config, Lowering):
            return self._dry_run(config, node)
        answer = self._upstream_answers[config, node]
        if isinstance(answer, Refusal):
            return answer
        return answers.empty_refusal(node) or answer

    def _dry_run(self, config: Config, node: Node) -> Answer:
        operands = Operands(self._constants.data, self._constants.can_fold)
        builder = Builder(Layout(self._constants.ranges(node)))
        try:
            values = lowerings.apply(config, builder, node, operands)
        except PluginError as error:
            if config.plugin != BUILTIN:
                raise
            return Failure(config.name, error)
        if isinstance(values, Refusal):
            return values
        needed = {ConfigPrecisionType.FP32}
        for op in ops_behind(value.tensor for value in values.values()):
            if op.outputs[0].is_dynamically_quantized:
                needed = {ConfigPrecisionType.DYNAMIC_QUANT}
            elif op.outputs[0].grid:
                needed.add(ConfigPrecisionType.STATIC_QUANT)
        if not needed.issubset(self._selection.precisions):
            return answers.precision_refusal()
        return list(dict.fromkeys([*operands.absorbed(node), node, *values]))

    def _ask_upstream(self, nodes: list[Node], standing: Iterable[Node]) -> None:
        """All at once, since ordinary sizes must stand in for the data-dependent ones."""
        with standing_in(standing):
            for node in nodes:
                for config in filter(self._selection.is_on, self._candidates(node, Upstream)):
                    instance = self._selection.instances[config]
                    answer = answers.ask(config, instance, node, self._program)
                    self._upstream_answers[config, node] = answer

    def _candidates(self, node: Node, kind: type[Config]) -> list[Config]:
        return [config for config in self._selection.candidates(node) if isinstance(config, kind)]


def _opinion(policy: Policy, subject: object, verdict: Refusal | None) -> Refusal | None:
    with blamed_on(str(policy), f"on {subject}"):
        try:
            opinion = policy.body(subject, verdict)
        except Refusal as raised:
            return raised
        if not isinstance(opinion, Refusal | None):
            raise TypeError(f"it returned {opinion!r}, not a Refusal or None")
    return opinion
