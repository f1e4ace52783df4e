"""The same report for the stock partitioner, with the causes that it does not name."""

from collections import defaultdict
from contextlib import suppress
from importlib import metadata
from itertools import groupby

from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, EdgeProgramManager, to_edge_transform_and_lower
from executorch.exir.backend.partitioner import PartitionResult
from torch.export import ExportedProgram
from torch.fx import Node

from xnnconfigs import fx
from xnnconfigs.analysis.stages import staged
from xnnconfigs.claims.claim import Denial
from xnnconfigs.claims.lowerings import shape_refusal
from xnnconfigs.claims.upstream import answers
from xnnconfigs.core.refusal import Cause, Refusal
from xnnconfigs.pipeline.partition.delegates import NodeRun
from xnnconfigs.pipeline.prepare.functional import functional_copy
from xnnconfigs.registry.targets import target_name
from xnnconfigs.report import collect
from xnnconfigs.report.model import Report


class _Enough(Exception):
    """Ends a lowering before its slowest part, serialization."""


class _Watched(XnnpackPartitioner):
    def __init__(self, serialize: bool) -> None:
        super().__init__()
        self._serialize = serialize
        self.report = Report("stock", plugins={"stock": metadata.version("executorch")})

    def transform_for_pre_decomposition(self, program: ExportedProgram) -> ExportedProgram:
        return functional_copy(program)

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        runs = []
        for graph in fx.graphs(exported_program):
            tagged = defaultdict(list)
            for node in graph.nodes:
                if node.op == "call_function" and "delegation_tag" in node.meta:
                    tagged[node.meta["delegation_tag"]].append(node)
                    self.report.fired.update(node.meta.get("xnn_partitioner_config", ())[:1])
            units = staged(list(graph.nodes), tagged.values())
            for inside, run in groupby(units, lambda unit: unit.inside and unit):
                nodes = [n for unit in run for n in unit.nodes if n.op == "call_function"]
                runs.append(NodeRun(nodes, bool(inside)))
        records = collect.records(runs, lambda node: self._denial(node, exported_program))
        self.report.methods.append(records)
        if not self._serialize:
            raise _Enough
        return result

    def _denial(self, node: Node, program: ExportedProgram) -> Denial:
        config = self.target_partitioner_configs.get(target_name(node))
        if node.graph is not program.graph:
            advice = "Use ExtendedXnnpackPartitioner."
            return Denial(
                None, Refusal("stock does not look inside branches", Cause.NO_CONFIG, advice)
            )
        if not config:
            return Denial(None, answers.unclaimed_refusal(node))
        name = type(config).__name__
        if not config.check_constraints(node, program):
            return Denial(name, answers.explain(config, node))
        if fx.is_quantization(node):
            return Denial(name, answers.unclaimed_refusal(node))
        unknown = Refusal("the config accepted it, yet it is in no partition", Cause.UNKNOWN)
        return Denial(name, shape_refusal(config.get_node_and_deps(node, program)) or unknown)


def explain_stock(
    program: ExportedProgram, serialize: bool = False
) -> tuple[Report, EdgeProgramManager | None]:
    """The report, and with `serialize` the lowered EdgeProgramManager."""
    partitioner, edge = _Watched(serialize), None
    with suppress(_Enough):
        edge = to_edge_transform_and_lower(
            program,
            partitioner=[partitioner],
            compile_config=EdgeCompileConfig(_check_ir_validity=False),
        )
    return partitioner.report, edge
