"""Takes back what tracing a convolution does to the bounds of dynamic sizes.

The fake convolution asks which of PyTorch's kernels would run. One of them wants at most 20,480
elements, and that guard narrows the size's range, by which the .pte's memory is then planned.
"""

from contextlib import suppress

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import disable_fake_tensor_cache
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_arg

from xnnconfigs.compat.names import ValueRanges, aten_op, enable_python_dispatcher

aten = torch.ops.aten
_CONVOLUTIONS = (
    *(aten.conv1d, aten.conv2d, aten.conv3d, aten.convolution),
    *(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d),
)


def keep_bounds(program: ExportedProgram) -> None:
    """Provokes each such guard, and widens the range again. No later trace asks a second time."""
    for module in program.graph_module.modules():
        if not isinstance(module, torch.fx.GraphModule):
            continue
        for node in module.graph.nodes:
            if getattr(aten_op(node.target), "overloadpacket", None) in _CONVOLUTIONS:
                _provoke(node, program)


def _provoke(node: Node, program: ExportedProgram) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
    images = node.all_input_nodes[0].meta["val"]
    if all(isinstance(size, int) for size in images.shape):
        return
    _widen(images.fake_mode.shape_env, program)
    mode = images.fake_mode
    with mode, disable_fake_tensor_cache(mode), enable_python_dispatcher(), suppress(RuntimeError):
        aten_op(node.target)(*args, **kwargs)  # If it fails, the real trace says why.
    _widen(images.fake_mode.shape_env, program)


def _widen(environment: ShapeEnv, program: ExportedProgram) -> None:
    guards = (guard for guard in environment.guards if str(guard.sloc).endswith(" in conv)"))
    for symbol in {symbol for guard in guards for symbol in guard.expr.free_symbols}:
        declared, now = program.range_constraints.get(symbol), environment.var_to_range[symbol]
        if declared is not None:
            least = min(now.lower, max(declared.lower, 2))
            environment.var_to_range[symbol] = ValueRanges(least, max(now.upper, declared.upper))


def forget_derived_ranges(program: ExportedProgram) -> None:
    """Loading a .pt2 lists sizes such as `2 * h` among the symbols, on which the next trace fails.

    Their ranges follow from those of the symbols, so nothing is lost.
    """
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    ranges = mode.shape_env.var_to_range if mode and mode.shape_env else {}
    for size in [size for size in ranges if not size.is_Symbol]:
        del ranges[size]
