"""channel_shuffle as a config and a visitor in ExecuTorch's own form. It imports no xnnconfigs."""

import logging

import torch
from executorch.backends.xnnpack.operators.node_visitor import NodeVisitor, get_tensor_value
from executorch.backends.xnnpack.partition.config.generic_node_configs import (
    GenericNodePartitionerConfig,
)
from executorch.backends.xnnpack.partition.config.xnnpack_config import ConfigPrecisionType
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.utils.utils import get_input_node
from executorch.backends.xnnpack.utils.xnnpack_constants import XNN_INVALID_VALUE_ID
from executorch.exir.backend.utils import WhyNoPartition
from torch.export import ExportedProgram

why = WhyNoPartition(logger=logging.getLogger(__name__))


class ChannelShuffleConfig(GenericNodePartitionerConfig):
    """channel_shuffle, with at most the batch dynamic."""

    target_name = "channel_shuffle.default"

    def supported_precision_types(self) -> list[ConfigPrecisionType]:
        return [ConfigPrecisionType.FP32]

    def get_original_aten(self) -> object:
        return torch.ops.aten.channel_shuffle.default

    def check_constraints(self, node: torch.fx.Node, ep: ExportedProgram) -> bool:
        if not all(isinstance(size, int) for size in node.meta["val"].shape[1:]):
            why(node, reason="only its batch may be a dynamic dim")
            return False
        return bool(self.check_common_constraints(node, ep))


class ChannelShuffleVisitor(NodeVisitor):
    target = "aten.channel_shuffle.default"

    def define_node(
        self,
        node: torch.fx.Node,
        xnn_graph: schema.XNNGraph,
        vals_to_ids: dict[torch.fx.Node, int],
        debug_handle: int,
    ) -> None:
        self.define_nodes_tensor_inputs_outputs(node, xnn_graph, vals_to_ids)
        source = vals_to_ids[get_input_node(node, 0)]
        declared = get_tensor_value(xnn_graph.xvalues[source])
        batch, channels, *pixels = declared.dims
        groups, area = node.args[1], torch.Size(pixels).numel()

        def scratch(*dims: object) -> int:
            index = len(xnn_graph.xvalues)
            value = schema.XNNTensorValue(
                declared.datatype, len(dims), list(dims), 0, XNN_INVALID_VALUE_ID, 0, index
            )
            xnn_graph.xvalues.append(schema.XValue(value))
            return index

        grouped = scratch(batch, groups, channels // groups, area)
        swapped = scratch(batch, channels // groups, groups, area)
        for step in (
            schema.XNNStaticReshape(4, [0, groups, channels // groups, area], source, grouped, 0),
            schema.XNNStaticTranspose(4, [0, 2, 1, 3], grouped, swapped, 0),
            schema.XNNStaticReshape(
                len(declared.dims), [0, channels, *pixels], swapped, vals_to_ids[node], 0
            ),
        ):
            xnn_graph.xnodes.append(schema.XNode(step, debug_handle))
